#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

#include "monarch/base/ids.h"
#include "monarch/base/time.h"
#include "monarch/io/fd.h"

namespace monarch::transport {

/// One step of polling: lets other threads run, and returns the time. Returns `kNever` instead
/// while other work needs the core, when a sleeping thread is woken sooner than a polling one.
Instant yield_briefly(Instant now);

/// A doorbell is one page of shared memory for each proc. All its peers map it, and there they
/// announce messages and wake the one thread that waits for each. Nothing here is a lock, so any
/// process may die at any moment. Every method may be called from any thread.
class Doorbell {
 public:
  /// Links are looked at in this many groups, so that a reader skips most of the idle ones.
  static constexpr unsigned kGroups = 64;
  static unsigned group_of(const ProcId& sender);

  /// A proc's threads are woken by signal. A gateway has one thread that waits for no signal, and
  /// is either awake or asleep.
  enum class Attention : std::uint8_t { by_signal, awake, asleep };

  static io::Fd make_memory();
  explicit Doorbell(const io::Fd& memory);

  // For peers.

  /// Says that a link of `group` has news.
  void announce(unsigned group);
  /// Call after `announce`. Wakes the threads that sleep on `signal`, and returns true if the
  /// owner's I/O thread must be woken: for no signal, or for one that an event loop watches.
  bool wake_if_awaited(std::optional<Signal> signal);

  // For the owner.

  /// The groups announced since the last call, a bit for each.
  std::uint64_t take_announced();
  /// Read it before looking for what `signal` stands for, and pass it to `poll` or `sleep`.
  std::uint32_t epoch(Signal signal) const { return bell(signal).epoch.load(); }
  void wake(Signal signal);
  /// Both return true when there is news or `signal` was woken. `poll` keeps the thread running, so
  /// that nobody pays for a wake-up, but gives up at once while other work needs the core.
  bool poll(Signal signal, std::uint32_t epoch, Instant until) const;
  bool sleep(Signal signal, std::uint32_t epoch, Instant deadline);
  void add_watchers(Signal signal, int count);
  /// Look for news once more between `asleep` and going to sleep.
  void set_attention(Attention attention) { page().attention = attention; }

 private:
  // Signals share bells, so a wake-up may be for somebody else.
  struct Bell {
    std::atomic<std::uint32_t> epoch;
    std::atomic<std::uint32_t> sleepers;
    std::atomic<std::int32_t> watchers;
  };
  struct Page {
    alignas(64) std::atomic<std::uint64_t> announced;
    std::atomic<Attention> attention;
    alignas(64) std::array<Bell, 331> bells;
  };

  Page& page() const { return *reinterpret_cast<Page*>(mapping_.data()); }
  Bell& bell(Signal signal) const {
    return page().bells[static_cast<std::uint64_t>(signal) % page().bells.size()];
  }

  io::Mapping mapping_;
};

}  // namespace monarch::transport
