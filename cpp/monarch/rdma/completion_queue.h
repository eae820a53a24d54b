#pragma once

#include <condition_variable>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "monarch/base/time.h"
#include "monarch/rdma/protocol.h"

namespace monarch::rdma {

/// These stats count the bytes of one transfer that took one route.
struct TransferStats {
  Route route = Route::copy;
  std::string path;  // where to, and for UCX by what
  bool writes = false;
  std::uint64_t bytes = 0;
  Duration time{};
};

/// A completion queue holds what the program has yet to hear: released memory, stats and warnings.
/// The threads that move data only write it. Any thread.
class CompletionQueue {
 public:
  struct Completions {
    std::vector<std::uint64_t> released;  // the tokens of memory that is no longer in use
    std::vector<TransferStats> stats;
    std::vector<std::string> notices;
  };

  void release(std::uint64_t token, const std::vector<TransferStats>& stats = {}) {
    const std::scoped_lock lock(mutex_);
    events_.released.push_back(token);
    events_.stats.insert(events_.stats.end(), stats.begin(), stats.end());
    changed_.notify_all();
  }

  /// Only the first of each fallback is kept.
  void notice(Route fallback, const std::string& text) {
    const std::scoped_lock lock(mutex_);
    if (noticed_.insert(fallback).second) events_.notices.push_back(text);
    changed_.notify_all();
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

  /// Blocks until there is something to take. False if it has closed instead.
  bool wait() {
    std::unique_lock lock(mutex_);
    const auto any = [this] { return !events_.released.empty() || !events_.notices.empty(); };
    changed_.wait(lock, [&] { return closed_ || any(); });
    return any();
  }

  Completions take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(events_, {});
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  Completions events_;
  std::set<Route> noticed_;
  bool closed_ = false;
};

}  // namespace monarch::rdma
