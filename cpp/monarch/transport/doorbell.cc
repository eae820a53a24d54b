#include "monarch/transport/doorbell.h"

#include <sched.h>

#include "monarch/io/futex.h"

namespace monarch {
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

unsigned Board::group_of(const ProcId& sender) {
  return (static_cast<std::uint64_t>(sender.mesh) * 17 + sender.rank) % kGroups;
}

Fd Board::make_memory() { return monarch::make_memory("monarch-board", sizeof(Page)); }

Board::Board(const Fd& memory) : mapping_(memory, sizeof(Page)) {}

void Board::announce(unsigned group) { page().news.fetch_or(1ULL << group); }

bool Board::ring_if_awaited(std::optional<Signal> signal) {
  if (const Attention attention = page().attention; attention != Attention::by_signal) {
    return attention == Attention::asleep;
  }
  if (!signal) return true;
  if (bell(*signal).sleepers.load() != 0) ring(*signal);
  return bell(*signal).watchers.load() != 0;
}

std::uint64_t Board::take_news() { return page().news.load() == 0 ? 0 : page().news.exchange(0); }

void Board::ring(Signal signal) {
  Bell& rung = bell(signal);
  ++rung.epoch;
  if (rung.sleepers.load() != 0) futex_wake_all(rung.epoch);
}

bool Board::poll(Signal signal, std::uint32_t epoch, Instant until) const {
  const Bell& watched = bell(signal);
  for (Instant now = Clock::now(); now < until; now = yield_briefly(now)) {
    if (page().news.load() != 0 || watched.epoch.load() != epoch) return true;
  }
  return false;
}

// A peer announces and then looks for sleepers; a sleeper registers and then looks for news. So at
// least one sees the other. If a third thread takes the news, it delivers and rings.
bool Board::sleep(Signal signal, std::uint32_t epoch, Instant deadline) {
  Bell& awaited = bell(signal);
  ++awaited.sleepers;
  const bool woken = page().news.load() != 0 || futex_wait(awaited.epoch, epoch, deadline);
  --awaited.sleepers;
  return woken;
}

void Board::add_watchers(Signal signal, int count) { bell(signal).watchers += count; }

}  // namespace monarch
