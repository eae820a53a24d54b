#pragma once

#include <algorithm>
#include <vector>

#include "monarch/quorum/messages.h"

namespace monarch::quorum {

/// Returns until when a heartbeat is believed, if the next is due after `interval`.
inline Instant believed_until(Instant heard, Duration interval) { return heard + 5 * interval / 2; }

/// A `HeartbeatMerger` makes one heartbeat for a replica out of the latest of each of its ranks.
class HeartbeatMerger {
 public:
  struct Merged {
    Heartbeat heartbeat;
    Instant valid_until;
  };

  explicit HeartbeatMerger(std::uint32_t ranks) : ranks_(ranks) {}

  void hear(std::uint32_t rank, const Heartbeat& heartbeat, Instant valid_until) {
    Merged& latest = ranks_.at(rank);
    if (heartbeat.progress >= latest.heartbeat.progress) latest = {heartbeat, valid_until};
  }

  /// The replica makes progress if any rank does, and waits only if all do.
  Merged merged() const {
    Merged all{{.waiting = true, .parcels = ranks_[0].heartbeat.parcels}, kNever};
    for (const auto& [heartbeat, valid_until] : ranks_) {
      all.heartbeat.progress += heartbeat.progress;
      all.heartbeat.written += heartbeat.written;
      all.heartbeat.waiting = all.heartbeat.waiting && heartbeat.waiting;
      all.heartbeat.paused = all.heartbeat.paused || heartbeat.paused;
      all.heartbeat.grace = std::max(all.heartbeat.grace, heartbeat.grace);
      all.heartbeat.parcels = std::min(all.heartbeat.parcels, heartbeat.parcels);
      all.valid_until = std::min(all.valid_until, valid_until);
    }
    return all;
  }

 private:
  std::vector<Merged> ranks_;
};

}  // namespace monarch::quorum
