#include "monarch/collective/frame_transport.h"

#include <cstring>

namespace monarch::collective {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kOwnedFramesMax = 4;
// A rank may exit without a word once it has finished a collective. By then all have begun it, so
// their labels are due within this time. If one is later, the rank died before its part was done.
constexpr Duration kLabelGrace = 1s;
// How long a peer's last words may lag behind the end of its other pipe.
constexpr Duration kLastWordsTimeout = 2s;
// How long a time-out may take to find the rank that holds up the others, and each step of that.
constexpr Duration kVerdictTimeout = 1s;
constexpr Duration kVerdictStep = 250ms;

}  // namespace

void Courier::begin(const Label& label, Duration timeout, void (*interrupt)()) {
  label_ = label;
  timeout_ = timeout;
  began_ = Clock::now();
  interrupt_ = interrupt;
  peers_.forget_verdict();
}

void Courier::end() {
  flush();
  ++finished_;
}

template <class Action>
auto Courier::blaming(int peer, Action action) {
  try {
    return action();
  } catch (const Error& error) {
    blame(peer, error);
  }
}

// The peer may have closed because of a third rank, and then it has said so by post.
void Courier::blame(int peer, const Error& error) {
  const Instant deadline = Clock::now() + kLastWordsTimeout;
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

bulk::Pipe* Courier::pipe(int peer) {
  Line& line = lines_[peer];
  if (line.pipe != nullptr) return line.pipe;
  line.pipe = peers_.pipe(peer, Use::collectives);
  if (line.pipe != nullptr) pipes_.push_back(line.pipe);
  return line.pipe;
}

template <class Ready>
void Courier::wait(int peer, Ready ready) {
  const auto step = [&] {
    if (peers_.failed()) throw Error(Code::unreachable, peers_.failure());
    pump_all();
    return ready();
  };
  peers_.waiter(Use::collectives).until(pipes_, step, [&] { check(peer, Clock::now()); });
}

void Courier::check(int peer, Instant now) {
  if (interrupt_ != nullptr) interrupt_();
  for (const auto& [rank, end] : peers_.ends()) {
    const bool unreached = pipe(rank) == nullptr && (rank == peer || lines_[rank].busy);
    const bool missing = end.collectives
                             ? *end.collectives <= finished_
                             : agreeing_ && now > std::max(end.when, began_) + kLabelGrace;
    if (unreached || missing) throw Error(Code::unreachable, end.how);
  }
  check_time(peer, now);
}

void Courier::check_time(int peer, Instant now) {
  if (now - began_ >= timeout_) peers_.expect_verdict(now + kVerdictTimeout);
  const Instant due = peers_.verdict_due();
  if (due == kNever) return;
  if (now < due) {
    if (std::exchange(demanded_, {peer, due}) != std::pair(peer, due) && due - now > kVerdictStep)
      peers_.demand_verdict(peer, due - now - kVerdictStep);
    return;
  }
  const Duration waited =
      std::min<Duration>(timeout_, std::chrono::floor<std::chrono::milliseconds>(now - began_));
  throw Error(Code::timeout, "rank ", peers_.rank(), " waited ", in_seconds(waited), " s for ",
              peers_.name(peer), " to ", agreeing_ ? "join " : "go on with ", label_.describe());
}

void Courier::send(int to, std::string_view bytes) { push(to, {bytes, {}}); }

void Courier::send(int to, Buffer bytes) {
  wait(to, [&] { return lines_[to].owned < kOwnedFramesMax; });
  ++lines_[to].owned;
  const std::string_view view = bytes.view();
  push(to, {view, std::move(bytes)});
}

void Courier::push(int to, Queued frame) {
  Line& line = lines_[to];
  line.queue.push_back(std::move(frame));
  if (pump(to) || std::exchange(line.busy, true)) return;
  busy_.push_back(to);
}

bool Courier::pump(int to) {
  Line& line = lines_[to];
  return pipe(to) != nullptr && blaming(to, [&] {
           for (; !line.queue.empty(); line.queue.pop_front()) {
             if (!line.pipe->try_send({finished_, line.queue.front().bytes})) return false;
             line.owned -= line.queue.front().owner.size() != 0 ? 1 : 0;
           }
           return line.pipe->flush();
         });
}

void Courier::pump_all() {
  std::erase_if(busy_, [this](int to) { return !(lines_[to].busy = !pump(to)); });
}

void Courier::flush() {
  while (!busy_.empty())
    wait(busy_.front(), [this, to = busy_.front()] { return !lines_[to].busy; });
}

const char* Courier::receive(int from, std::size_t size) {
  std::optional<bulk::Frame> frame;
  wait(from, [&] {
    if (pipe(from) != nullptr) frame = blaming(from, [&] { return lines_[from].pipe->peek(); });
    return frame.has_value();
  });
  if (frame->tag == finished_ && frame->bytes.size() == size) return frame->bytes.data();
  throw Error(Code::protocol, peers_.name(from), " is out of step in ", label_.describe());
}

void Courier::check_label(int from) {
  Label theirs;
  agreeing_ = true;
  std::memcpy(&theirs, receive(from, sizeof theirs), sizeof theirs);
  agreeing_ = false;
  release(from);
  if (theirs == label_) return;
  throw Error(Code::invalid_argument, "the ranks disagree about collective number ", finished_ + 1,
              ": ", peers_.name(from), " called ", theirs.describe(), ", but ",
              peers_.name(peers_.rank()), " called ", label_.describe());
}

}  // namespace monarch::collective
