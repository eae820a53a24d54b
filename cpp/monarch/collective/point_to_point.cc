#include "monarch/collective/point_to_point.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "monarch/base/error.h"

namespace monarch::collective {
namespace {

using namespace std::chrono_literals;

// Past it, a peer that does not read learns of this rank's end without the reason.
constexpr Duration kFinalFrameTimeout = 1s;
constexpr Duration kCheckInterval = 250ms;
// So that one peer's data delays no other's.
constexpr int kFramesPerTurnMax = 8;
constexpr std::size_t kFailureBytesMax = 4096;

template <class T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

void require(bool expected) {
  if (!expected) throw Error(Code::protocol, "it sent something that makes no sense");
}

template <class T>
T value_of(std::string_view bytes) {
  T value{};
  require(bytes.size() == sizeof value);
  std::memcpy(&value, bytes.data(), bytes.size());
  return value;
}

template <class T>
T pop(std::list<T>& list) {
  T first = std::move(list.front());
  list.pop_front();
  return first;
}

}  // namespace

PointToPoint::PointToPoint(Peers& peers, Finish finish)
    : peers_(peers),
      finish_(std::move(finish)),
      thread_(io::start_thread("monarch-p2p", [this] { run(); })) {}

void PointToPoint::close(std::uint64_t collectives) {
  std::unique_lock lock(mutex_);
  goodbye_ = collectives;
  lock.unlock();
  peers_.waiter(Use::point_to_point).wake();
  thread_.join();
}

void PointToPoint::add(OperationPtr operation) {
  const std::scoped_lock lock(mutex_);
  added_.push_back(std::move(operation));
  peers_.waiter(Use::point_to_point).wake();
}

void PointToPoint::await_told() {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, kFinalFrameTimeout, [this] { return all_told_; });
}

void PointToPoint::run() {
  Instant deadline = kNever;
  for (bool over = false; !over;) {
    const auto work = [&] {
      std::unique_lock lock(mutex_);
      const auto goodbye = goodbye_;  // before the last operations are taken
      lock.unlock();
      const bool moved = step();
      bool told = false;
      if (peers_.failed()) {
        const std::string why = peers_.failure();
        told = send_final_frames(Opcode::failure, why.substr(0, kFailureBytesMax), why);
      } else if (goodbye) {
        told = send_final_frames(Opcode::goodbye, bytes_of(*goodbye), "the group was destroyed");
      }
      if (goodbye) deadline = std::min(deadline, Clock::now() + kFinalFrameTimeout);
      over = goodbye && (told || Clock::now() > deadline);
      return moved || over;
    };
    peers_.waiter(Use::point_to_point)
        .until(pipes_, work, [this] { peers_.expire(); }, kCheckInterval);
  }
}

bool PointToPoint::step() {
  moved_ = false;
  for (const int peer : peers_.take_arrivals()) {
    pipes_.push_back(peer_states_[peer].pipe = peers_.pipe(peer, Use::point_to_point));
  }
  std::unique_lock lock(mutex_);
  const std::vector<OperationPtr> added = std::exchange(added_, {});
  lock.unlock();
  for (const OperationPtr& operation : added) take(operation);
  for (const auto& [peer, within] : peers_.take_demands()) {
    peer_states_[peer].control_frames.push_back({Opcode::find_culprit, bytes_of(within)});
  }
  for (auto& [peer, state] : peer_states_) {
    if (state.pipe != nullptr && !state.ended) serve(peer, state);
  }
  if (peers_.any_ended() && (moved_ || !added.empty() || peers_.ends().size() != known_ends_)) {
    const auto ends = peers_.ends();
    known_ends_ = ends.size();
    for (const auto& [peer, end] : ends) end_operations_with(peer, end);
  }
  return moved_;
}

void PointToPoint::take(const OperationPtr& operation) {
  const int peer = operation->root;
  for (int rank = std::max(peer, 0); rank < (peer == kAnyRank ? peers_.ranks() : peer + 1);
       ++rank) {
    if (rank != peers_.rank()) peers_.pipe(rank, Use::point_to_point);
  }
  if (operation->verb == Verb::send) {
    const Offer offer{operation->id, operation->tag, operation->fingerprint};
    PeerState& state = peer_states_[peer];
    state.offered[operation->id] = operation;
    if (peer == peers_.rank())
      return read(peer, state, {std::uint64_t(Opcode::offer), bytes_of(offer)});
    state.control_frames.push_back({Opcode::offer, bytes_of(offer)});
    return;
  }
  for (auto& [from, state] : peer_states_) {
    for (auto offer = state.offers.begin(); offer != state.offers.end(); ++offer) {
      if (matches(from, *offer, operation)) return void(state.offers.erase(offer));
    }
  }
  receives_.push_back(operation);
}

// If the offer matches, the transfer begins.
bool PointToPoint::matches(int from, const Offer& offer, const OperationPtr& receive) {
  if ((receive->root != from && receive->root != kAnyRank) || receive->tag != offer.tag)
    return false;
  PeerState& state = peer_states_[from];
  receive->root = from;
  if (offer.fingerprint.bytes != receive->fingerprint.bytes ||
      offer.fingerprint.type != receive->type) {
    peers_.fail(text("the ranks disagree: ", peers_.name(from), " called ",
                     offer.fingerprint.describe(), ", but ", peers_.name(peers_.rank()), " called ",
                     receive->fingerprint.describe()));
    state.receiving.push_back(receive);
  } else if (from == peers_.rank()) {
    const OperationPtr send = state.offered.extract(offer.id).mapped();
    std::ranges::copy(send->inputs[0], receive->outputs[0].begin());
    finish_(send, {});
    finish_(receive, {});
  } else {
    state.receiving.push_back(receive);
    state.control_frames.push_back({Opcode::accept, bytes_of(offer.id)});
  }
  return true;
}

void PointToPoint::serve(int peer, PeerState& state) {
  try {
    for (int count = 0; count < kFramesPerTurnMax; ++count) {
      const auto frame = state.pipe->peek();
      if (!frame) break;
      moved_ = true;
      read(peer, state, *frame);
      state.pipe->pop();
    }
    if (!state.ended) write(state);
  } catch (const Error& error) {
    state.ended = moved_ = true;
    if (error.code() == Code::unreachable) {
      peers_.note_end(peer, text("died, or its link broke: ", error.what()));
    } else {
      peers_.fail(text(peers_.name(peer), " was lost: ", error.what()));
    }
  }
}

void PointToPoint::read(int peer, PeerState& state, const bulk::Frame& frame) {
  require(frame.tag <= static_cast<std::uint64_t>(Opcode::goodbye));
  const auto opcode = static_cast<Opcode>(frame.tag);
  if (opcode == Opcode::failure) {
    require(!frame.bytes.empty());
    peers_.fail(std::string(frame.bytes));
  } else if (opcode == Opcode::goodbye) {
    peers_.note_end(peer, "has left the group: it destroyed the group, or exited",
                    value_of<std::uint64_t>(frame.bytes));
  } else if (peers_.failed() || state.told) {
    return;
  } else if (opcode == Opcode::offer) {
    const auto offer = value_of<Offer>(frame.bytes);
    for (auto receive = receives_.begin(); receive != receives_.end(); ++receive) {
      if (matches(peer, offer, *receive)) return void(receives_.erase(receive));
    }
    state.offers.push_back(offer);
  } else if (opcode == Opcode::find_culprit) {
    const auto within = value_of<Duration>(frame.bytes);
    require(within >= 0s && within < 1min);
    peers_.expect_culprit(Clock::now() + within);
  } else if (opcode == Opcode::accept) {
    auto entry = state.offered.extract(value_of<std::uint64_t>(frame.bytes));
    require(!entry.empty());
    state.sending.push_back(std::move(entry.mapped()));
  } else if (opcode == Opcode::received) {
    require(!state.sent.empty());
    finish_(pop(state.sent), {});
  } else {
    require(!state.receiving.empty());
    const Bytes rest = state.receiving.front()->outputs[0].subspan(state.received_bytes);
    require(frame.bytes.size() <= rest.size());
    state.received_bytes += frame.bytes.copy(rest.data(), rest.size());
    if (frame.bytes.size() < rest.size()) return;
    state.received_bytes = 0;
    state.control_frames.push_back({Opcode::received, {}, pop(state.receiving)});
  }
}

// The peer's final frame may still be unread, so its end is left for the reading side to find.
void PointToPoint::write(PeerState& state) try {
  const auto try_send = [&](Opcode opcode, std::string_view bytes) {
    const bool taken = state.pipe->try_send({static_cast<std::uint64_t>(opcode), bytes});
    moved_ |= taken;
    return taken;
  };
  while (!state.control_frames.empty() &&
         try_send(state.control_frames.front().opcode, state.control_frames.front().bytes)) {
    if (OperationPtr operation = pop(state.control_frames).ends)
      state.ending.push_back(std::move(operation));
  }
  if (state.pipe->flush()) {
    for (const OperationPtr& operation : std::exchange(state.ending, {})) finish_(operation, {});
  }
  for (int count = 0;
       count < kFramesPerTurnMax && state.control_frames.empty() && !state.sending.empty();
       ++count) {
    const Bytes rest = state.sending.front()->inputs[0].subspan(state.sent_bytes);
    const std::size_t size = std::min(rest.size(), bulk::kFrameBytesMax);
    if (!try_send(Opcode::data, {rest.data(), size})) break;
    state.sent_bytes = size < rest.size() ? state.sent_bytes + size : 0;
    if (size == rest.size()) state.sent.push_back(pop(state.sending));
  }
} catch (const Error& error) {
  if (error.code() != Code::unreachable) throw;
}

// A rank that has left fails only the operations that name it. One that has died fails the group.
void PointToPoint::end_operations_with(int peer, const Peers::End& end) {
  const bool all_gone = std::cmp_equal(known_ends_ + 1, peers_.ranks());
  std::vector<OperationPtr> waiting;
  receives_.remove_if([&](const OperationPtr& receive) {
    const bool hopeless =
        receive->root == peer || (receive->root == kAnyRank && (all_gone || !end.collectives));
    if (hopeless) waiting.push_back(receive);
    return hopeless;
  });
  PeerState& state = peer_states_[peer];
  state.receiving.insert(state.receiving.end(), waiting.begin(), waiting.end());
  const bool any = !state.offered.empty() || !state.sending.empty() || !state.sent.empty() ||
                   !state.receiving.empty();
  if (any && !end.collectives) peers_.fail(end.how);
  state.ended = true;
  if (!peers_.failed()) end_operations(state, end.how);
}

void PointToPoint::end_operations(PeerState& state, const std::string& error) {
  for (const ControlFrame& control_frame : state.control_frames) {
    if (control_frame.ends) finish_(control_frame.ends, {});
  }
  for (const OperationPtr& operation : std::exchange(state.ending, {})) finish_(operation, {});
  for (const auto& [id, operation] : std::exchange(state.offered, {})) finish_(operation, error);
  for (auto* operations : {&state.sending, &state.sent, &state.receiving}) {
    for (const OperationPtr& operation : std::exchange(*operations, {})) finish_(operation, error);
  }
  state.control_frames.clear();
  state.offers.clear();
}

// Returns true when every peer has been sent the frame.
bool PointToPoint::send_final_frames(Opcode opcode, const std::string& bytes,
                                     const std::string& error) {
  bool all_told = true;
  for (const OperationPtr& operation : std::exchange(receives_, {})) finish_(operation, error);
  for (auto& [peer, state] : peer_states_) {
    end_operations(state, error);
    if (state.pipe == nullptr || state.ended) continue;
    try {
      state.told = state.told || state.pipe->try_send({static_cast<std::uint64_t>(opcode), bytes});
      all_told &= state.told && state.pipe->flush();
    } catch (const Error&) {
      state.ended = true;
    }
  }
  const std::scoped_lock lock(mutex_);
  all_told_ = all_told;
  changed_.notify_all();
  return all_told;
}

}  // namespace monarch::collective
