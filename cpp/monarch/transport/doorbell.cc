#include "monarch/transport/doorbell.h"

#include <sched.h>

#include "monarch/io/futex.h"

namespace monarch::transport {
namespace {

using namespace std::chrono_literals;

// A yield that takes this long gave a whole time slice to other work. A sleeping thread would have
// been woken sooner, so this thread does not poll for a while.
constexpr Duration kSlowYield = 1ms;
constexpr Duration kPollingPause = 200ms;
thread_local Instant no_polling_until;

}  // namespace

Instant yield_briefly(Instant now) {
  if (now < no_polling_until) return kNever;
  sched_yield();
  const Instant after = Clock::now();
  if (after - now > kSlowYield) no_polling_until = after + kPollingPause;
  return after;
}

unsigned Doorbell::group_of(const ProcId& sender) {
  return (static_cast<std::uint64_t>(sender.mesh) * 17 + sender.rank) % kGroups;
}

io::Fd Doorbell::make_memory() { return io::make_memory("monarch-doorbell", sizeof(Page)); }

Doorbell::Doorbell(const io::Fd& memory) : mapping_(memory, sizeof(Page)) {}

void Doorbell::announce(unsigned group) { page().announced.fetch_or(1ULL << group); }

bool Doorbell::wake_if_awaited(std::optional<Signal> signal) {
  if (const Attention attention = page().attention; attention != Attention::by_signal) {
    return attention == Attention::asleep;
  }
  if (!signal) return true;
  if (bell(*signal).sleepers.load() != 0) wake(*signal);
  return bell(*signal).watchers.load() != 0;
}

std::uint64_t Doorbell::take_announced() {
  return page().announced.load() == 0 ? 0 : page().announced.exchange(0);
}

void Doorbell::wake(Signal signal) {
  Bell& woken = bell(signal);
  ++woken.epoch;
  if (woken.sleepers.load() != 0) io::futex_wake_all(woken.epoch);
}

bool Doorbell::poll(Signal signal, std::uint32_t epoch, Instant until) const {
  const Bell& watched = bell(signal);
  for (Instant now = Clock::now(); now < until; now = yield_briefly(now)) {
    if (page().announced.load() != 0 || watched.epoch.load() != epoch) return true;
  }
  return false;
}

// A peer announces and then looks for sleepers; a sleeper registers and then looks for news. So at
// least one sees the other. If a third thread takes the news, it delivers the message and wakes the
// sleeper.
bool Doorbell::sleep(Signal signal, std::uint32_t epoch, Instant deadline) {
  Bell& awaited = bell(signal);
  ++awaited.sleepers;
  const bool woken = page().announced.load() != 0 || io::futex_wait(awaited.epoch, epoch, deadline);
  --awaited.sleepers;
  return woken;
}

void Doorbell::add_watchers(Signal signal, int count) { bell(signal).watchers += count; }

}  // namespace monarch::transport
