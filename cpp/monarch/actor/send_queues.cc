#include "monarch/actor/send_queues.h"

#include <algorithm>

#include "monarch/base/recent.h"
#include "monarch/wire/codec.h"

namespace monarch::actor {
namespace {

// What a queued message takes beyond its bytes, so that empty ones are bounded too.
constexpr std::uint64_t kOverheadBytes = 256;

}  // namespace

std::uint64_t SendQueues::cost(const Message& message) {
  return kOverheadBytes + message.route.size() + message.body.size();
}

SendQueues::Queue* SendQueues::queue_to(const Address& to) { return find(queues_, to); }

SendQueues::Queue* SendQueues::queue_to(const View& to) { return find(casts_, encode(*to)); }

// Two views count as overlapping unless one ends before the other begins.
bool SendQueues::overlap(const Queue& one, const Queue& other) {
  if (one.to.inbox != other.to.inbox || one.to.proc.mesh != other.to.proc.mesh) return false;
  if (!one.view) return other.view && other.view->position(one.to.proc);
  if (!other.view) return overlap(other, one);
  const auto last = [](const Queue& queue) { return queue.view->at(queue.view->count() - 1).proc; };
  return one.to.proc <= last(other) && other.to.proc <= last(one);
}

bool SendQueues::may_send(const Queue& queue, std::uint64_t sequence) const {
  // With no mark on its way no credit would ever come, as when the limit has just been lowered.
  if (queue.sent - queue.read >= context_.limits.mailbox_bytes && queue.marked != queue.read) {
    return false;
  }
  if (paused_.contains(queue.to.proc.mesh)) return false;
  if (!queue.view && waiting_casts_ == 0) return true;
  return std::none_of(waiting_.begin(), waiting_.lower_bound(sequence),
                      [&](const auto& earlier) { return overlap(queue, *earlier.second); });
}

void SendQueues::send(const Address& to, Message message, Charge& charge) {
  Queue& queue = queues_[to];
  queue.to = to;
  admit(queue, std::move(message), charge);
}

void SendQueues::send(const View& to, Message message) {
  Queue& queue = casts_[encode(*to)];
  if (!queue.view) std::tie(queue.to, queue.view) = std::pair(to->at(0), to);
  Charge charge;
  admit(queue, std::move(message), charge);
}

void SendQueues::admit(Queue& queue, Message message, Charge& charge) {
  if (message.header.call != kNoCall) {
    ++queue.calls;
    queue.newest_call = message.header.call;
  } else {
    ++queue.unconfirmed;
    queue.last_call = queue.newest_call;
  }
  const bool needs_credit = message.header.kind == Kind::request;
  if (!needs_credit || (queue.backlog.empty() && may_send(queue, last_sequence_ + 1))) {
    return transmit(queue, std::move(message));
  }
  if (!charge) {
    const std::size_t size = message.body.size();
    queued_bytes_ += size;
    charge = Charge(this, [size](SendQueues* queues) { queues->queued_bytes_ -= size; });
  }
  queued_bytes_ += cost(message) - message.body.size();
  queue.backlog.push_back({std::move(message), charge, ++last_sequence_});
  waiting_[queue.backlog.front().sequence] = &queue;
  waiting_casts_ += queue.view ? 1 : 0;
}

void SendQueues::transmit(Queue& queue, Message message) {
  bool marks = false;
  if (message.header.kind == Kind::request) {
    if (queue.sent == 0) message.header.flags |= kFirstToInbox;
    queue.sent += cost(message);
    marks = queue.sent - queue.marked >= context_.limits.mailbox_bytes / 4;
    if (marks) queue.marked = queue.sent;
  }
  if (queue.view) {
    context_.transmit(*queue.view, message);
    if (marks) ask_credit_(queue.view, queue.marked);
  } else {
    message.header.mark = marks ? queue.marked : 0;
    context_.transmit(queue.to.proc, std::move(message));
  }
}

Message SendQueues::dequeue(Queue& queue, const std::deque<Queued>::iterator& entry) {
  waiting_.erase(queue.backlog.front().sequence);
  Message message = std::move(entry->message);
  queue.backlog.erase(entry);
  if (!queue.backlog.empty()) waiting_[queue.backlog.front().sequence] = &queue;
  waiting_casts_ -= queue.view ? 1 : 0;
  queued_bytes_ -= cost(message) - message.body.size();
  context_.environment.notify(kRoomToSend);
  return message;
}

// Sends in the order of the messages' sequence numbers, across queues.
template <class Wanted>
void SendQueues::send_waiting(Wanted wanted) {
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    const auto [sequence, queue] = *next;
    if (wanted(*queue, sequence)) transmit(*queue, dequeue(*queue, queue->backlog.begin()));
    next = waiting_.upper_bound(sequence);
  }
}

void SendQueues::advance() { send_waiting(std::bind_front(&SendQueues::may_send, this)); }

void SendQueues::give_credit(Queue& queue, std::uint64_t mark) {
  if (mark <= queue.read || mark > queue.marked) return;
  queue.read = mark;
  if (!queue.backlog.empty()) advance();
}

void SendQueues::flush(const Members& to) {
  send_waiting([&](const Queue& queue, std::uint64_t) {
    return queue.to.proc.mesh == to.mesh && (to.inbox == kRootInbox || queue.to.inbox == to.inbox);
  });
}

void SendQueues::flush_all() {
  send_waiting([](const Queue&, std::uint64_t) { return true; });
}

void SendQueues::pause(MeshId mesh, bool paused) {
  if (paused) {
    paused_.insert(mesh);
  } else {
    paused_.erase(mesh);
  }
  advance();
}

bool SendQueues::withdraw_from(Queue& queue, CallId call) {
  const auto entry = std::ranges::find(
      queue.backlog, call, [](const Queued& queued) { return queued.message.header.call; });
  if (entry == queue.backlog.end()) return false;
  dequeue(queue, entry);
  return true;
}

// A view's queue is forgotten once it has lost a member, so that those of ended meshes do not stay.
void SendQueues::close(const Address& to) {
  Queue* queue = find(queues_, to);
  while (queue != nullptr && !queue->backlog.empty()) dequeue(*queue, queue->backlog.begin());
  queues_.erase(to);
  std::erase_if(casts_, [&](const auto& entry) {
    const Queue& cast = entry.second;
    return cast.to.inbox == to.inbox && cast.backlog.empty() && cast.view->position(to.proc);
  });
}

std::uint64_t SendQueues::close_all(const ProcId& proc) {
  std::uint64_t unconfirmed = 0;
  std::erase_if(casts_, [&](const auto& entry) {
    const Queue& cast = entry.second;
    if (!cast.view->position(proc)) return false;
    unconfirmed += cast.unconfirmed;
    return cast.backlog.empty();
  });
  auto entry = queues_.lower_bound({proc, kRootInbox});
  while (entry != queues_.end() && entry->first.proc == proc) {
    unconfirmed += entry->second.unconfirmed;
    close(Address(entry++->first));
  }
  return unconfirmed;
}

void SendQueues::call_ended(const Address& to, CallId call, bool answered) {
  Queue* queue = find(queues_, to);
  if (queue == nullptr) return;
  --queue->calls;
  if (answered && call > queue->last_call) queue->unconfirmed = 0;
}

void SendQueues::cast_answered(const View& to, CallId call) {
  Queue* queue = queue_to(to);
  if (queue != nullptr && call > queue->last_call) queue->unconfirmed = 0;
}

std::int64_t SendQueues::calls(const Address& to) const {
  const Queue* queue = find(queues_, to);
  return queue == nullptr ? 0 : queue->calls;
}

void SendQueues::list_peers(const HostLoss& loss, std::set<ProcId>& found) const {
  for (const auto& [to, queue] : queues_) {
    if (loss.covers(to.proc.host)) found.insert(to.proc);
  }
  for (const auto& [key, queue] : casts_) loss.list(*queue.view, found);
}

}  // namespace monarch::actor
