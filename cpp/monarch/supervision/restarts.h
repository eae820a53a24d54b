#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <optional>

#include "monarch/wire/control.h"

namespace monarch::supervision {

/// This decides, for one proc mesh, whether a dead rank is replaced.
class Restarts {
 public:
  /// The doubling of the back-off ends here, unless the first is longer still.
  static constexpr Duration kBackoffMax = std::chrono::minutes(1);

  explicit Restarts(const control::Restart& policy = {}) : policy_(policy) {}

  /// Counts a death. Returns how long to wait before the restart, or nothing if there is none.
  std::optional<Duration> grant(std::uint32_t rank, Instant now) {
    auto& recent = restarts_[rank];
    while (!recent.empty() && now - recent.front() >= policy_.within) recent.pop_front();
    if (recent.size() >= policy_.restarts_max) return {};
    Duration delay = policy_.backoff;
    for (std::size_t i = 0; i < recent.size() && delay > Duration(0) && delay < kBackoffMax; ++i) {
      delay = std::min(2 * delay, kBackoffMax);
    }
    recent.push_back(now);
    return delay;
  }

  void forbid() { policy_.restarts_max = 0; }
  const control::Restart& policy() const { return policy_; }

 private:
  control::Restart policy_;
  std::map<std::uint32_t, std::deque<Instant>> restarts_;
};

}  // namespace monarch::supervision
