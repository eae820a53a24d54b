#pragma once

#include <chrono>

namespace monarch {

using Clock = std::chrono::steady_clock;
using Instant = Clock::time_point;
using Duration = std::chrono::nanoseconds;

inline constexpr Instant kNever = Instant::max();

/// For a time-out that a peer names: above 0, and safe to multiply.
inline bool is_sane(Duration timeout) {
  return timeout >= std::chrono::milliseconds(1) && timeout <= std::chrono::years(10);
}

inline double in_seconds(Duration duration) {
  return std::chrono::duration<double>(duration).count();
}

}  // namespace monarch
