#pragma once

#include <algorithm>
#include <vector>

#include "monarch/quorum/messages.h"

namespace monarch::quorum {

/// How long a replica has kept others waiting. One that waits too proves so by its pulses, which
/// tells it from one that froze in the middle of a collective.
class ProgressClock {
 public:
  explicit ProgressClock(std::uint32_t ranks) : ranks_(ranks) {}

  void hear(std::uint32_t rank, const Pulse& pulse, Instant valid_until) {
    if (pulse.progress < ranks_[rank].pulse.progress) return;  // it was overtaken
    if (pulse.progress > ranks_[rank].pulse.progress) reset();
    ranks_[rank] = {pulse, valid_until};
  }

  void reset() { stalled_ = {}; }

  bool is_waiting(Instant now) const {
    return std::ranges::all_of(
        ranks_, [&](const Rank& rank) { return rank.pulse.waiting && now < rank.valid_until; });
  }

  /// Returns whether `allowance` is used up.
  bool run(Duration elapsed, Duration allowance) {
    Duration grace{};
    for (const Rank& rank : ranks_) {
      if (rank.pulse.paused) return false;
      grace = std::max(grace, rank.pulse.grace);
    }
    stalled_ += elapsed;
    return stalled_ - grace > allowance;
  }

  Duration stalled() const { return stalled_; }

 private:
  struct Rank {
    Pulse pulse;
    Instant valid_until;
  };

  std::vector<Rank> ranks_;
  Duration stalled_{};
};

}  // namespace monarch::quorum
