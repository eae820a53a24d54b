#include "monarch/collective/frame_transport.h"

#include <cstring>

namespace monarch::collective {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kOwnedFramesMax = 4;
// A rank may exit without a message once it has finished a collective. By then all have begun it,
// so their fingerprints are due within this time. If one is later, the rank died before its part
// was done.
constexpr Duration kFingerprintGrace = 1s;
// How long a peer's final frame may lag behind the end of its other pipe.
constexpr Duration kFinalFrameLag = 2s;
// How long a time-out may take to find the rank that holds up the others, and each step of that.
constexpr Duration kCulpritTimeout = 1s;
constexpr Duration kCulpritStep = 250ms;

}  // namespace

void FrameTransport::begin(const Fingerprint& fingerprint, Duration timeout, void (*interrupt)()) {
  fingerprint_ = fingerprint;
  timeout_ = timeout;
  began_ = Clock::now();
  interrupt_ = interrupt;
  peers_.forget_culprit();
}

void FrameTransport::end() {
  flush();
  ++finished_;
}

template <class Action>
auto FrameTransport::blaming(int peer, Action action) {
  try {
    return action();
  } catch (const Error& error) {
    blame(peer, error);
  }
}

// The peer may have closed because of a third rank, and then it has said so on the point-to-point
// pipe.
void FrameTransport::blame(int peer, const Error& error) {
  const Instant deadline = Clock::now() + kFinalFrameLag;
  if (error.code() == Code::unreachable) {
    peers_.waiter(Use::collectives)
        .until(
            {},
            [&] {
              return peers_.failed() || peers_.ends().contains(peer) || Clock::now() > deadline;
            },
            [] {});
  }
  peers_.note_end(peer, text("was lost: ", error.what()));
  throw Error(Code::unreachable, peers_.ends().at(peer).how);
}

bulk::Pipe* FrameTransport::pipe(int peer) {
  PeerState& state = peer_states_[peer];
  if (state.pipe != nullptr) return state.pipe;
  state.pipe = peers_.pipe(peer, Use::collectives);
  if (state.pipe != nullptr) pipes_.push_back(state.pipe);
  return state.pipe;
}

template <class Ready>
void FrameTransport::wait(int peer, Ready ready) {
  const auto step = [&] {
    if (peers_.failed()) throw Error(Code::unreachable, peers_.failure());
    pump_all();
    return ready();
  };
  peers_.waiter(Use::collectives).until(pipes_, step, [&] { check(peer, Clock::now()); });
}

void FrameTransport::check(int peer, Instant now) {
  if (interrupt_ != nullptr) interrupt_();
  for (const auto& [rank, end] : peers_.ends()) {
    const bool unreached = pipe(rank) == nullptr && (rank == peer || peer_states_[rank].busy);
    const bool missing = end.collectives
                             ? *end.collectives <= finished_
                             : agreeing_ && now > std::max(end.when, began_) + kFingerprintGrace;
    if (unreached || missing) throw Error(Code::unreachable, end.how);
  }
  check_time(peer, now);
}

void FrameTransport::check_time(int peer, Instant now) {
  if (now - began_ >= timeout_) peers_.expect_culprit(now + kCulpritTimeout);
  const Instant due = peers_.culprit_due();
  if (due == kNever) return;
  if (now < due) {
    if (std::exchange(demanded_, {peer, due}) != std::pair(peer, due) && due - now > kCulpritStep)
      peers_.demand_culprit(peer, due - now - kCulpritStep);
    return;
  }
  const Duration waited =
      std::min<Duration>(timeout_, std::chrono::floor<std::chrono::milliseconds>(now - began_));
  throw Error(Code::timeout, "rank ", peers_.rank(), " waited ", in_seconds(waited), " s for ",
              peers_.name(peer), " to ", agreeing_ ? "join " : "go on with ",
              fingerprint_.describe());
}

void FrameTransport::send(int to, std::string_view bytes) { push(to, {bytes, {}}); }

void FrameTransport::send(int to, Buffer bytes) {
  wait(to, [&] { return peer_states_[to].owned < kOwnedFramesMax; });
  ++peer_states_[to].owned;
  const std::string_view view = bytes.view();
  push(to, {view, std::move(bytes)});
}

void FrameTransport::push(int to, Queued frame) {
  PeerState& state = peer_states_[to];
  state.queue.push_back(std::move(frame));
  if (pump(to) || std::exchange(state.busy, true)) return;
  busy_.push_back(to);
}

bool FrameTransport::pump(int to) {
  PeerState& state = peer_states_[to];
  return pipe(to) != nullptr && blaming(to, [&] {
           for (; !state.queue.empty(); state.queue.pop_front()) {
             if (!state.pipe->try_send({finished_, state.queue.front().bytes})) return false;
             state.owned -= state.queue.front().owner.size() != 0 ? 1 : 0;
           }
           return state.pipe->flush();
         });
}

void FrameTransport::pump_all() {
  std::erase_if(busy_, [this](int to) {
    const bool is_flushed = pump(to);
    peer_states_[to].busy = !is_flushed;
    return is_flushed;
  });
}

void FrameTransport::flush() {
  while (!busy_.empty())
    wait(busy_.front(), [this, to = busy_.front()] { return !peer_states_[to].busy; });
}

const char* FrameTransport::receive(int from, std::size_t size) {
  std::optional<bulk::Frame> frame;
  wait(from, [&] {
    if (pipe(from) != nullptr)
      frame = blaming(from, [&] { return peer_states_[from].pipe->peek(); });
    return frame.has_value();
  });
  if (frame->tag == finished_ && frame->bytes.size() == size) return frame->bytes.data();
  throw Error(Code::protocol, peers_.name(from), " is out of step in ", fingerprint_.describe());
}

void FrameTransport::check_fingerprint(int from) {
  Fingerprint theirs;
  agreeing_ = true;
  std::memcpy(&theirs, receive(from, sizeof theirs), sizeof theirs);
  agreeing_ = false;
  release(from);
  if (theirs == fingerprint_) return;
  throw Error(Code::invalid_argument, "the ranks disagree about collective number ", finished_ + 1,
              ": ", peers_.name(from), " called ", theirs.describe(), ", but ",
              peers_.name(peers_.rank()), " called ", fingerprint_.describe());
}

}  // namespace monarch::collective
