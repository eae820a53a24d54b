#pragma once

#include <map>
#include <memory>

#include "monarch/actor/call.h"
#include "monarch/actor/lanes.h"
#include "monarch/base/recent.h"

namespace monarch {

/// The sending half of a proc: requests, their replies, and who is known to be gone.
///
/// A cast goes to each member through the same lane as a direct message, so one sender's messages
/// to one inbox keep their order whatever view they were sent to.
class Outbox {
 public:
  /// `pick` compares no more members than this.
  static constexpr Index kChoicesMax = 64;

  explicit Outbox(Surroundings& around) : around_(around), lanes_(around) {}

  /// The member with the fewest unanswered calls from this proc. Ties take turns.
  Audience pick(std::shared_ptr<const Members> members);
  /// Whether to send now or wait for `kRoomToSend`. Throws if the message is too large ever to go.
  bool has_room(const Audience& audience, const Message& message) const;
  std::uint64_t progress(const Audience& audience) const;

  /// For a `request` or a `probe`. If the view holds a member that is known to be gone, the call
  /// fails at once and nobody gets the message.
  std::shared_ptr<Call> call(const Audience& audience, const Message& message);
  /// Wants no reply. A member that is gone is skipped, and the message is returned if it asks.
  void post(const Audience& audience, const Message& message);
  /// Needs no credit. Throws if the body is too large.
  void reply(const Port& port, Status status, Buffer body, std::uint16_t flags = 0);
  /// False if the call has ended already, or is not a request.
  bool cancel(CallId id);
  /// The positions in its view of the members that a call still waits for.
  std::pair<std::shared_ptr<const Members>, Indices> unanswered(CallId id) const;

  /// For a `reply`, `credit` or `closed`.
  void receive(const ProcId& from, Message message);
  void proc_lost(const ProcId& proc, const Failure& why);
  void fail_all(const Failure& why);

  const Failure* why_lost(const ProcId& proc) const { return lost_procs_.find(proc); }
  void check_size(std::size_t bytes) const;
  Lanes& lanes() { return lanes_; }

 private:
  struct Pending {
    std::shared_ptr<Call> call;
    Audience audience;
    std::vector<bool> answered;  // empty for an audience of one
    bool is_request = true;

    bool awaits(Index position) const;
  };
  using Calls = std::map<CallId, Pending>;

  const Failure* why_gone(const Address& address) const;
  void send(const Audience& audience, const Message& message, CallId call);
  void take_reply(Message message);
  void fail_calls(const ProcId& proc, std::optional<InboxId> inbox, const Failure& why);
  void end(Calls::iterator entry, const Failure* why);

  Surroundings& around_;
  Lanes lanes_;
  Calls calls_;
  Recent<Address, Failure> closed_inboxes_;
  Recent<ProcId, Failure> lost_procs_;
  std::uint64_t picks_ = 0;
};

}  // namespace monarch
