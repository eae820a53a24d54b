#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>

#include "monarch/actor/node_context.h"

namespace monarch::actor {

/// The send queues do credit-based flow control. A queue holds this proc's requests to one inbox,
/// in order, and lets out no more than `mailbox_bytes` and one message beyond what the inbox has
/// read.
///
/// Casts to a view on other hosts have one queue for the view, which goes by its slowest member.
/// No request passes an earlier one that waits in another queue for one of its receivers.
class SendQueues {
 public:
  /// A charge counts a body in `queued_bytes` for as long as it lives. The queues that one message
  /// goes to share it.
  using Charge = std::shared_ptr<void>;
  using View = std::shared_ptr<const Members>;
  /// Must call `credit` once every member of the view has read all that it was sent, or is gone.
  using AskCredit = std::function<void(const View&, std::uint64_t mark)>;

  SendQueues(NodeContext& context, AskCredit ask_credit)
      : context_(context), ask_credit_(std::move(ask_credit)) {}

  static std::uint64_t cost(const Message& message);

  /// Sends or queues. `charge` starts empty and is passed again for each receiver of one body.
  void send(const Address& to, Message message, Charge& charge);
  void send(const View& to, Message message);
  template <class To>
  void credit(const To& from, std::uint64_t mark) {
    if (Queue* queue = queue_to(from)) give_credit(*queue, mark);
  }
  /// Sends without credit what is queued for these inboxes, or for procs, for all of theirs, so
  /// that a stop cannot overtake it.
  void flush(const Members& to);
  void flush_all();
  /// While a mesh is paused, its requests queue.
  void pause(MeshId mesh, bool paused);
  bool is_paused(MeshId mesh) const { return paused_.contains(mesh); }
  /// True if the call was still queued, and so will never arrive.
  template <class To>
  bool withdraw(const To& to, CallId call) {
    Queue* queue = queue_to(to);
    return queue != nullptr && withdraw_from(*queue, call);
  }
  void close(const Address& to);
  /// Returns how many one-way messages are not known to have been read.
  std::uint64_t close_all(const ProcId& proc);
  /// Sends what has become free to go since a queue was closed or a call withdrawn.
  void advance();

  void call_ended(const Address& to, CallId call, bool answered);
  void cast_answered(const View& to, CallId call);
  /// How many calls are unanswered, apart from casts.
  std::int64_t calls(const Address& to) const;
  bool is_open(const Address& to) const { return queues_.contains(to); }
  template <class To>
  bool has_backlog(const To& to) {
    const Queue* queue = queue_to(to);
    return queue != nullptr && !queue->backlog.empty();
  }
  /// Grows as the inbox reads.
  template <class To>
  std::uint64_t progress(const To& to) {
    const Queue* queue = queue_to(to);
    return queue == nullptr ? 0 : queue->read;
  }
  std::uint64_t queued_bytes() const { return queued_bytes_; }
  void list_peers(const HostLoss& loss, std::set<ProcId>& found) const;

 private:
  struct Queued {
    Message message;
    Charge charge;
    std::uint64_t sequence = 0;
  };
  struct Queue {
    Address to;  // of a view, its first member
    View view;
    std::uint64_t sent = 0;  // these three count cost since the queue opened
    std::uint64_t marked = 0;
    std::uint64_t read = 0;
    std::int64_t calls = 0;
    std::uint64_t unconfirmed = 0;  // one-way messages since the last reply that proves them read
    CallId last_call = kNoCall;     // the newest call when the last of those was sent
    CallId newest_call = kNoCall;
    std::deque<Queued> backlog;
  };

  Queue* queue_to(const Address& to);
  Queue* queue_to(const View& to);
  static bool overlap(const Queue& one, const Queue& other);
  bool may_send(const Queue& queue, std::uint64_t sequence) const;
  void admit(Queue& queue, Message message, Charge& charge);
  void transmit(Queue& queue, Message message);
  void give_credit(Queue& queue, std::uint64_t mark);
  bool withdraw_from(Queue& queue, CallId call);
  Message dequeue(Queue& queue, const std::deque<Queued>::iterator& entry);
  template <class Wanted>
  void send_waiting(Wanted wanted);

  NodeContext& context_;
  AskCredit ask_credit_;
  std::uint64_t queued_bytes_ = 0;
  std::uint64_t last_sequence_ = 0;
  std::map<Address, Queue> queues_;
  std::map<std::string, Queue> casts_;       // by the encoded view
  std::map<std::uint64_t, Queue*> waiting_;  // by the sequence number of the first in its backlog
  std::size_t waiting_casts_ = 0;            // messages
  std::set<MeshId> paused_;
};

}  // namespace monarch::actor
