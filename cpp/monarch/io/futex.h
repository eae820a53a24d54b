#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <ctime>

#include "monarch/base/time.h"

// Unlike std::atomic::wait, these work between processes and take a deadline.
namespace monarch::io {

/// Sleeps while `word` is `expected`. False at the deadline or after a signal handler ran.
inline bool futex_wait(std::atomic<std::uint32_t>& word, std::uint32_t expected, Instant deadline) {
  const auto nanoseconds = Duration(deadline.time_since_epoch()).count();
  const timespec until{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  return syscall(SYS_futex, &word, FUTEX_WAIT_BITSET, expected,
                 deadline == kNever ? nullptr : &until, nullptr, FUTEX_BITSET_MATCH_ANY) == 0 ||
         errno == EAGAIN;
}

inline void futex_wake_all(std::atomic<std::uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace monarch::io
