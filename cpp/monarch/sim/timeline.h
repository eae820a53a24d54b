#pragma once

#include <functional>
#include <map>
#include <random>

#include "monarch/base/time.h"

namespace monarch::sim {

/// The latencies say how long things take in a simulation.
struct Latencies {
  /// Without it, only the two below take any time.
  bool jitter = true;
  Duration between_hosts = std::chrono::microseconds(100);
  /// A process does nothing else for this long when it sends or receives a message.
  Duration message_cost{};
};

/// The timeline is the simulated clock, and the one source of chance.
class Timeline {
 public:
  /// Beats never end, so they do not keep a cluster from being quiet.
  enum class Noise : std::uint8_t { loud, background };

  Timeline(std::uint64_t seed, const Latencies& latencies) : latencies(latencies), random_(seed) {}

  Instant now() const { return now_; }
  void at(Instant when, std::function<void()> action, Noise noise = Noise::loud) {
    loud_ += noise == Noise::loud ? 1 : 0;
    events_.emplace(std::max(when, now_), Event{std::move(action), noise});
  }
  void after(Duration delay, std::function<void()> action) { at(now_ + delay, std::move(action)); }

  /// False if `limit` passes first.
  bool run_until(Duration limit, const std::function<bool()>& done) {
    for (const Instant end = now_ + limit; !done();) {
      if (events_.empty() || events_.begin()->first > end) {
        now_ = end;
        return done();
      }
      const auto event = events_.extract(events_.begin());
      now_ = event.key();
      if (event.mapped().noise == Noise::loud)
        std::tie(loud_, last_loud_) = std::pair(loud_ - 1, now_);
      event.mapped().action();
    }
    return true;
  }
  bool run_until_quiet(Duration limit, Duration for_how_long) {
    last_loud_ = now_;
    return run_until(limit, [&] {
      return events_.empty() || (loud_ == 0 && now_ - last_loud_ >= for_how_long);
    });
  }

  std::uint64_t random() { return random_(); }
  /// From 0 to just below `bound`. The standard distributions differ between libraries.
  std::uint64_t random(std::uint64_t bound) { return random_() % bound; }
  /// Mostly far below `longest`.
  Duration jitter(Duration longest) {
    if (!latencies.jitter) return {};
    return Duration(random(static_cast<std::uint64_t>(longest.count()) + 1) >> random(8));
  }

  const Latencies latencies;

 private:
  struct Event {
    std::function<void()> action;
    Noise noise;
  };

  std::mt19937_64 random_;
  Instant now_;
  std::multimap<Instant, Event> events_;
  std::uint64_t loud_ = 0;
  Instant last_loud_;
};

}  // namespace monarch::sim
