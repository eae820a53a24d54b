#pragma once

#include <utility>

#include "monarch/quorum/messages.h"

namespace monarch::quorum {

/// A `ProgressClock` measures how long a replica has kept others waiting. A replica that itself
/// waits shows that by its heartbeats, unlike one that froze in the middle of a collective.
class ProgressClock {
 public:
  /// Takes a heartbeat that stands for all of the replica's ranks.
  void hear(const Heartbeat& heartbeat, Instant valid_until) {
    if (heartbeat.progress < heartbeat_.progress) return;  // it was overtaken
    if (heartbeat.progress > heartbeat_.progress) reset();
    heartbeat_ = heartbeat;
    valid_until_ = valid_until;
  }

  void reset() {
    stalled_ = {};
    is_running_ = false;
  }

  bool is_waiting(Instant now) const { return heartbeat_.waiting && now < valid_until_; }

  /// Adds `elapsed`, unless a rank is paused or the last reset fell within it. Returns whether
  /// `allowance` is used up.
  bool run(Duration elapsed, Duration allowance) {
    if (heartbeat_.paused) return false;
    if (std::exchange(is_running_, true)) stalled_ += elapsed;
    return stalled_ - heartbeat_.grace > allowance;
  }

  Duration stalled() const { return stalled_; }

  /// Adds `elapsed` to the time for which no heartbeat has been believed, and returns that time.
  Duration count_silence(Instant now, Duration elapsed) {
    return silent_ = now < valid_until_ ? Duration{} : silent_ + elapsed;
  }

 private:
  Heartbeat heartbeat_;
  Instant valid_until_;
  Duration stalled_{};
  Duration silent_{};
  bool is_running_ = false;
};

}  // namespace monarch::quorum
