#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>

#include "monarch/actor/surroundings.h"
#include "monarch/base/recent.h"
#include "monarch/wire/failure.h"

namespace monarch {

struct Delivery {
  ProcId from;
  Message message;
};

/// The receiving half of a proc: the mail of its actors and channels, and the credit for it.
class Inboxes {
 public:
  /// Past this many, an actor that is not reading them misses cancellations and returned mail.
  static constexpr std::size_t kNoticesMax = 65536;

  explicit Inboxes(Surroundings& around) : around_(around) {}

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
  /// The actor is no longer running `call`, although it has not asked for more mail yet.
  void answered(InboxId id, CallId call);
  /// What its actor is running, for how long, and what waits.
  std::string describe(InboxId id) const;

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
    std::string actor_name;  // empty for a channel and for the root
    std::string running;
    CallId running_call = kNoCall;
    Instant running_since;
  };

  void set_running(InboxId id, Inbox& inbox, std::string_view method);

  void refuse(const ProcId& from, const Header& header, const Failure& why);
  void cancel(Inbox& inbox, const ProcId& from, Message message);
  void give_credit(const ProcId& to, const Header& header);
  void tell_closed(const ProcId& to, InboxId id, const Failure& why);

  Surroundings& around_;
  std::map<InboxId, Inbox> inboxes_;
  std::map<InboxId, Instant> unopened_;  // a handle can outrun the spawn that it refers to
  Recent<InboxId, Failure> closed_;
};

}  // namespace monarch
