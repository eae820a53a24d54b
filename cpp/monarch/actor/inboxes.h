#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>

#include "monarch/actor/handler_stats.h"
#include "monarch/actor/node_context.h"
#include "monarch/base/recent.h"
#include "monarch/wire/failure.h"

namespace monarch::actor {

/// A delivery is a message in an inbox, with its sender.
struct Delivery {
  ProcId from;
  Message message;
  HandlerStats::HandlerId handler_id =
      HandlerStats::kNoHandler;  // of a request that an actor has taken
};

/// The inboxes are the receiving half of a proc: the mail of its actors and channels, and the
/// credit for it.
class Inboxes {
 public:
  /// Past this many, an actor that is not reading them misses cancellations and returned mail.
  static constexpr std::size_t kNoticesMax = 65536;

  explicit Inboxes(NodeContext& context) : context_(context) {}

  /// Mail that came early is kept.
  void open(InboxId id);
  /// `owner` hears when it closes. The actor counts as running its constructor until the first
  /// `take`.
  void open_for_actor(InboxId id, const std::string& name, const ProcId& owner);
  /// Refuses new requests, and puts a `stop` behind the queued ones.
  void drain(InboxId id, const Failure& why);
  /// Drops the mail and tells everybody who has sent any.
  void close(InboxId id, const Failure& why);
  /// Closes every inbox and tells nobody.
  void close_all(const Failure& why);
  /// Queues something that passes the ordinary mail. Dropped if the inbox is closed.
  void add_notice(InboxId id, Delivery notice);

  /// Notices come first. A closed inbox always gives a `stop` whose route is the `Failure`.
  std::optional<Delivery> take(InboxId id, bool notices_only = false);
  /// A handler counts as running until its actor asks for more mail, or until this.
  void handled(InboxId id, HandlerStats::HandlerId handler_id, bool failed);
  /// The handler that the actor took last goes on until `handled`, whatever it takes meanwhile.
  void detach_handler(InboxId id);
  /// What its actor is running, for how long, and what waits.
  std::string describe(InboxId id) const;

  std::vector<telemetry::Json> report() const;
  /// The last actors that have failed.
  std::vector<telemetry::Json> report_failures() const {
    return {failures_.begin(), failures_.end()};
  }
  /// Takes back a `question` that the root has not read.
  void withdraw_question(CallId call);

  /// For a `request`, `probe`, `marker` or `cancel`.
  void receive(const ProcId& from, Message message);
  void forget_sender(const ProcId& proc);
  void list_peers(const HostLoss& loss, std::set<ProcId>& found) const;
  void tick(Instant now);

 private:
  struct Inbox {
    std::deque<Delivery> notices;
    std::deque<Delivery> mail;
    std::set<ProcId> senders;
    std::optional<Failure> refusing;
    std::optional<HandlerStats> stats;  // not for a channel or the root
  };

  HandlerStats::HandlerId begin(InboxId id, HandlerStats& stats, std::string_view method,
                                CallId call);
  void end(InboxId id, HandlerStats& stats, HandlerStats::HandlerId handler_id, bool failed);
  void note_end(HandlerStats& stats, const Failure& why);

  void refuse(const ProcId& from, const Header& header, const Failure& why);
  void cancel(Inbox& inbox, const ProcId& from, Message message);
  void give_credit(const ProcId& to, const Header& header);
  void tell_closed(const ProcId& to, InboxId id, const Failure& why);

  NodeContext& context_;
  std::map<InboxId, Inbox> inboxes_;
  std::map<InboxId, Instant> unopened_;  // a handle can outrun the spawn that it refers to
  Recent<InboxId, Failure> closed_;
  std::deque<telemetry::Json> failures_;
};

}  // namespace monarch::actor
