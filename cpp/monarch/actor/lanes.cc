#include "monarch/actor/lanes.h"

#include <algorithm>

#include "monarch/base/recent.h"

namespace monarch {
namespace {

// What a queued message takes beyond its bytes, so that empty ones are bounded too.
constexpr std::uint64_t kOverheadBytes = 256;

}  // namespace

std::uint64_t Lanes::cost(const Message& message) {
  return kOverheadBytes + message.route.size() + message.body.size();
}

// With no mark on its way no credit would ever come, as when the limit has just been lowered.
bool Lanes::has_credit(const Lane& lane) const {
  return lane.sent - lane.read < around_.limits.mailbox_bytes || lane.marked == lane.read;
}

void Lanes::send(const Address& to, Message message, Charge& charge) {
  Lane& lane = lanes_[to];
  if (message.header.call != kNoCall) {
    ++lane.calls;
    lane.newest_call = message.header.call;
  } else {
    ++lane.unconfirmed;
    lane.last_call = lane.newest_call;
  }
  if (message.header.kind == Kind::probe) {
    around_.environment.transmit(to.proc, std::move(message));
  } else if (lane.queue.empty() && has_credit(lane)) {
    transmit(to, lane, std::move(message));
  } else {
    if (!charge) {
      const std::size_t size = message.body.size();
      queued_bytes_ += size;
      charge = Charge(this, [size](Lanes* lanes) { lanes->queued_bytes_ -= size; });
    }
    queued_bytes_ += cost(message) - message.body.size();
    lane.queue.push_back({std::move(message), charge});
  }
}

void Lanes::transmit(const Address& to, Lane& lane, Message message) {
  if (lane.sent == 0) message.header.flags |= kOpensLane;
  lane.sent += cost(message);
  if (lane.sent - lane.marked >= around_.limits.mailbox_bytes / 4) {
    message.header.mark = lane.marked = lane.sent;
  }
  around_.environment.transmit(to.proc, std::move(message));
}

Message Lanes::dequeue(Lane& lane, const std::deque<Queued>::iterator& entry) {
  Message message = std::move(entry->message);
  lane.queue.erase(entry);
  queued_bytes_ -= cost(message) - message.body.size();
  around_.environment.notify(kRoomToSend);
  return message;
}

void Lanes::credit(const Address& from, std::uint64_t mark) {
  Lane* lane = find(lanes_, from);
  if (lane == nullptr || mark <= lane->read || mark > lane->marked) return;
  lane->read = mark;
  while (!lane->queue.empty() && has_credit(*lane)) {
    transmit(from, *lane, dequeue(*lane, lane->queue.begin()));
  }
}

void Lanes::flush(const Address& to) {
  Lane* lane = find(lanes_, to);
  while (lane != nullptr && !lane->queue.empty()) {
    transmit(to, *lane, dequeue(*lane, lane->queue.begin()));
  }
}

void Lanes::flush_all(const std::optional<ProcId>& proc) {
  auto entry = proc ? lanes_.lower_bound({*proc, kRootInbox}) : lanes_.begin();
  for (; entry != lanes_.end() && (!proc || entry->first.proc == proc); ++entry) {
    flush(entry->first);
  }
}

bool Lanes::withdraw(const Address& to, CallId call) {
  Lane* lane = find(lanes_, to);
  if (lane == nullptr) return false;
  const auto entry = std::ranges::find(
      lane->queue, call, [](const Queued& queued) { return queued.message.header.call; });
  if (entry == lane->queue.end()) return false;
  dequeue(*lane, entry);
  return true;
}

void Lanes::close(const Address& to) {
  Lane* lane = find(lanes_, to);
  while (lane != nullptr && !lane->queue.empty()) dequeue(*lane, lane->queue.begin());
  lanes_.erase(to);
}

std::uint64_t Lanes::close_all(const ProcId& proc) {
  std::uint64_t unconfirmed = 0;
  auto entry = lanes_.lower_bound({proc, kRootInbox});
  while (entry != lanes_.end() && entry->first.proc == proc) {
    unconfirmed += entry->second.unconfirmed;
    close(Address(entry++->first));
  }
  return unconfirmed;
}

void Lanes::call_ended(const Address& to, CallId call, bool answered) {
  Lane* lane = find(lanes_, to);
  if (lane == nullptr) return;
  --lane->calls;
  if (answered && call > lane->last_call) lane->unconfirmed = 0;
}

std::int64_t Lanes::calls(const Address& to) const {
  const Lane* lane = find(lanes_, to);
  return lane == nullptr ? 0 : lane->calls;
}

bool Lanes::has_queue(const Address& to) const {
  const Lane* lane = find(lanes_, to);
  return lane != nullptr && !lane->queue.empty();
}

std::uint64_t Lanes::progress(const Address& to) const {
  const Lane* lane = find(lanes_, to);
  return lane == nullptr ? 0 : lane->read;
}

}  // namespace monarch
