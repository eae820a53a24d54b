#pragma once

#include <algorithm>
#include <vector>

#include "monarch/quorum/messages.h"

namespace monarch::quorum {

/// A `ProgressClock` measures how long a replica has kept others waiting. A replica that itself
/// waits shows that by its heartbeats, unlike one that froze in the middle of a collective.
class ProgressClock {
 public:
  explicit ProgressClock(std::uint32_t ranks) : ranks_(ranks) {}

  void hear(std::uint32_t rank, const Heartbeat& heartbeat, Instant valid_until) {
    if (heartbeat.progress < ranks_[rank].heartbeat.progress) return;  // it was overtaken
    if (heartbeat.progress > ranks_[rank].heartbeat.progress) reset();
    ranks_[rank] = {heartbeat, valid_until};
  }

  void reset() { stalled_ = {}; }

  bool is_waiting(Instant now) const {
    return std::ranges::all_of(
        ranks_, [&](const Rank& rank) { return rank.heartbeat.waiting && now < rank.valid_until; });
  }

  /// Adds `elapsed`, unless a rank is paused. Returns whether `allowance` is used up.
  bool run(Duration elapsed, Duration allowance) {
    Duration grace{};
    for (const Rank& rank : ranks_) {
      if (rank.heartbeat.paused) return false;
      grace = std::max(grace, rank.heartbeat.grace);
    }
    stalled_ += elapsed;
    return stalled_ - grace > allowance;
  }

  Duration stalled() const { return stalled_; }

 private:
  struct Rank {
    Heartbeat heartbeat;
    Instant valid_until;
  };

  std::vector<Rank> ranks_;
  Duration stalled_{};
};

}  // namespace monarch::quorum
