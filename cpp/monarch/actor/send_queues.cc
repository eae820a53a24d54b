#include "monarch/actor/send_queues.h"

#include <algorithm>

#include "monarch/base/recent.h"
#include "monarch/wire/codec.h"

namespace monarch {
namespace {

// What a queued message takes beyond its bytes, so that empty ones are bounded too.
constexpr std::uint64_t kOverheadBytes = 256;

}  // namespace

std::uint64_t Lanes::cost(const Message& message) {
  return kOverheadBytes + message.route.size() + message.body.size();
}

Lanes::Lane* Lanes::lane_to(const Address& to) { return find(lanes_, to); }

Lanes::Lane* Lanes::lane_to(const View& to) { return find(casts_, encode(*to)); }

// Two views count as overlapping unless one ends before the other begins.
bool Lanes::overlap(const Lane& one, const Lane& other) {
  if (one.to.inbox != other.to.inbox || one.to.proc.mesh != other.to.proc.mesh) return false;
  if (!one.view) return other.view && other.view->position(one.to.proc);
  if (!other.view) return overlap(other, one);
  const auto last = [](const Lane& lane) { return lane.view->at(lane.view->count() - 1).proc; };
  return one.to.proc <= last(other) && other.to.proc <= last(one);
}

bool Lanes::may_send(const Lane& lane, std::uint64_t turn) const {
  // With no mark on its way no credit would ever come, as when the limit has just been lowered.
  if (lane.sent - lane.read >= around_.limits.mailbox_bytes && lane.marked != lane.read) {
    return false;
  }
  if (paused_.contains(lane.to.proc.mesh)) return false;
  if (!lane.view && waiting_casts_ == 0) return true;
  return std::none_of(waiting_.begin(), waiting_.lower_bound(turn),
                      [&](const auto& earlier) { return overlap(lane, *earlier.second); });
}

void Lanes::send(const Address& to, Message message, Charge& charge) {
  Lane& lane = lanes_[to];
  lane.to = to;
  admit(lane, std::move(message), charge);
}

void Lanes::send(const View& to, Message message) {
  Lane& lane = casts_[encode(*to)];
  if (!lane.view) std::tie(lane.to, lane.view) = std::pair(to->at(0), to);
  Charge charge;
  admit(lane, std::move(message), charge);
}

void Lanes::admit(Lane& lane, Message message, Charge& charge) {
  if (message.header.call != kNoCall) {
    ++lane.calls;
    lane.newest_call = message.header.call;
  } else {
    ++lane.unconfirmed;
    lane.last_call = lane.newest_call;
  }
  const bool needs_credit = message.header.kind == Kind::request;
  if (!needs_credit || (lane.queue.empty() && may_send(lane, last_turn_ + 1))) {
    return transmit(lane, std::move(message));
  }
  if (!charge) {
    const std::size_t size = message.body.size();
    queued_bytes_ += size;
    charge = Charge(this, [size](Lanes* lanes) { lanes->queued_bytes_ -= size; });
  }
  queued_bytes_ += cost(message) - message.body.size();
  lane.queue.push_back({std::move(message), charge, ++last_turn_});
  waiting_[lane.queue.front().turn] = &lane;
  waiting_casts_ += lane.view ? 1 : 0;
}

void Lanes::transmit(Lane& lane, Message message) {
  bool marks = false;
  if (message.header.kind == Kind::request) {
    if (lane.sent == 0) message.header.flags |= kOpensLane;
    lane.sent += cost(message);
    marks = lane.sent - lane.marked >= around_.limits.mailbox_bytes / 4;
    if (marks) lane.marked = lane.sent;
  }
  if (lane.view) {
    around_.transmit(*lane.view, message);
    if (marks) ask_credit_(lane.view, lane.marked);
  } else {
    message.header.mark = marks ? lane.marked : 0;
    around_.transmit(lane.to.proc, std::move(message));
  }
}

Message Lanes::dequeue(Lane& lane, const std::deque<Queued>::iterator& entry) {
  waiting_.erase(lane.queue.front().turn);
  Message message = std::move(entry->message);
  lane.queue.erase(entry);
  if (!lane.queue.empty()) waiting_[lane.queue.front().turn] = &lane;
  waiting_casts_ -= lane.view ? 1 : 0;
  queued_bytes_ -= cost(message) - message.body.size();
  around_.environment.notify(kRoomToSend);
  return message;
}

// In the order of their turns, across lanes.
template <class Wanted>
void Lanes::send_waiting(Wanted wanted) {
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    const auto [turn, lane] = *next;
    if (wanted(*lane, turn)) transmit(*lane, dequeue(*lane, lane->queue.begin()));
    next = waiting_.upper_bound(turn);
  }
}

void Lanes::advance() { send_waiting(std::bind_front(&Lanes::may_send, this)); }

void Lanes::give_credit(Lane& lane, std::uint64_t mark) {
  if (mark <= lane.read || mark > lane.marked) return;
  lane.read = mark;
  if (!lane.queue.empty()) advance();
}

void Lanes::flush(const Members& to) {
  send_waiting([&](const Lane& lane, std::uint64_t) {
    return lane.to.proc.mesh == to.mesh && (to.inbox == kRootInbox || lane.to.inbox == to.inbox);
  });
}

void Lanes::flush_all() {
  send_waiting([](const Lane&, std::uint64_t) { return true; });
}

void Lanes::pause(MeshId mesh, bool paused) {
  paused ? void(paused_.insert(mesh)) : void(paused_.erase(mesh));
  advance();
}

bool Lanes::withdraw_from(Lane& lane, CallId call) {
  const auto entry = std::ranges::find(
      lane.queue, call, [](const Queued& queued) { return queued.message.header.call; });
  if (entry == lane.queue.end()) return false;
  dequeue(lane, entry);
  return true;
}

// A view's lane is forgotten once it has lost a member, so that those of ended meshes do not stay.
void Lanes::close(const Address& to) {
  Lane* lane = find(lanes_, to);
  while (lane != nullptr && !lane->queue.empty()) dequeue(*lane, lane->queue.begin());
  lanes_.erase(to);
  std::erase_if(casts_, [&](const auto& entry) {
    const Lane& cast = entry.second;
    return cast.to.inbox == to.inbox && cast.queue.empty() && cast.view->position(to.proc);
  });
}

std::uint64_t Lanes::close_all(const ProcId& proc) {
  std::uint64_t unconfirmed = 0;
  std::erase_if(casts_, [&](const auto& entry) {
    const Lane& cast = entry.second;
    if (!cast.view->position(proc)) return false;
    unconfirmed += cast.unconfirmed;
    return cast.queue.empty();
  });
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

void Lanes::cast_answered(const View& to, CallId call) {
  Lane* lane = lane_to(to);
  if (lane != nullptr && call > lane->last_call) lane->unconfirmed = 0;
}

std::int64_t Lanes::calls(const Address& to) const {
  const Lane* lane = find(lanes_, to);
  return lane == nullptr ? 0 : lane->calls;
}

void Lanes::list_peers(const HostLoss& loss, std::set<ProcId>& found) const {
  for (const auto& [to, lane] : lanes_) {
    if (loss.covers(to.proc.host)) found.insert(to.proc);
  }
  for (const auto& [key, lane] : casts_) loss.list(*lane.view, found);
}

}  // namespace monarch
