#pragma once

#include <functional>
#include <map>
#include <memory>

#include "monarch/actor/call.h"
#include "monarch/actor/send_queues.h"
#include "monarch/actor/tombstones.h"
#include "monarch/telemetry/json.h"

namespace monarch::actor {

/// The outbox is the sending half of a proc: requests and their replies.
///
/// On this host a message goes to each member through its own send queue. For other hosts it is one
/// *cast*, and nothing that is done for it here takes time in proportion to the number of members.
class Outbox {
 public:
  /// `pick` compares no more members than this.
  static constexpr Index kChoicesMax = 64;

  explicit Outbox(NodeContext& context);

  /// The member with the fewest unanswered calls from this proc. Ties take turns.
  Recipients pick(std::shared_ptr<const Members> members);
  /// Whether to send now or wait for `kRoomToSend`. Throws if the message is too large ever to go.
  bool has_room(const Recipients& recipients, const Message& message);
  std::uint64_t progress(const Recipients& recipients);

  /// If the view holds a member that is known to be gone, the call fails at once and nobody gets
  /// the message.
  std::shared_ptr<Call> call(const Recipients& recipients, const Message& message);
  /// Makes a call that never fails: it is done when each member has answered or is gone. `then`
  /// runs after that, at the latest in the next `advance`. Not for a `request`.
  std::shared_ptr<Call> survey(const SendQueues::View& members, Message message,
                               std::function<void()> then = {});
  /// Sends a message that wants no reply. A member that is gone is skipped, and the message is
  /// returned if it asks.
  void post(const Recipients& recipients, const Message& message);
  /// Sends a reply, which needs no credit. Throws if the body is too large.
  void reply(InboxId sender, const Port& port, Status status, Buffer body, std::uint16_t flags = 0);
  /// False if the call has ended already, or is not a request.
  bool cancel(CallId id);
  /// The positions in its view of the members that a call still waits for.
  std::pair<std::shared_ptr<const Members>, Ranges> unanswered(CallId id) const;

  /// The oldest of the requests that something is waiting for.
  std::vector<telemetry::Json> report() const;

  /// For a `reply`, `credit` or `closed`.
  void receive(const ProcId& from, const Message& message);
  void proc_lost(const ProcId& proc, const Failure& why);
  void fail_all(const Failure& why);
  /// Does what had to wait until all of one piece of news was taken in.
  void advance();
  void list_peers(const HostLoss& loss, std::set<ProcId>& found) const;

  void check_size(std::size_t bytes) const;
  SendQueues& send_queues() { return send_queues_; }
  Tombstones& tombstones() { return tombstones_; }

 private:
  struct Pending {
    std::shared_ptr<Call> call;
    Recipients recipients;
    Ranges answered;
    Index remaining = 0;
    bool is_request = true;
    bool is_cast = false;
    std::function<void()> then;  // only a survey has one
    InboxId sender{};
    std::string method;
    Instant since;

    bool awaits(Index position) const;
  };
  using Calls = std::map<CallId, Pending>;

  bool is_cast(const Recipients& recipients) const;
  const Failure* why_gone(const Address& address) const;
  const Failure* why_gone(const Members& members) const;
  void send(const Recipients& recipients, const Message& message, CallId call);
  void give_back(const Message& message, const Address& to, const Failure& why);
  void take_reply(const Message& message);
  void count_answers(Calls::iterator entry, const Ranges& positions);
  void fail_calls(const ProcId& proc, std::optional<InboxId> inbox, const Failure& why);
  void end(Calls::iterator entry, const Failure* why);
  void record(const Pending& ended, bool failed) const;

  NodeContext& context_;
  SendQueues send_queues_;
  Tombstones tombstones_;
  Calls calls_;
  std::size_t casts_ = 0;  // among the calls, with surveys
  std::vector<std::function<void()>> due_;
  std::uint64_t picks_ = 0;
};

}  // namespace monarch::actor
