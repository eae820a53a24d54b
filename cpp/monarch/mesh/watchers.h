#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "monarch/io/fd.h"
#include "monarch/transport/doorbell.h"

namespace monarch {

/// A watcher is how an event loop waits: `fd` is readable while there are signals to take. Any
/// thread.
class Watcher {
 public:
  int fd() const { return event_.get(); }

  void fire(Signal signal) {
    const std::scoped_lock lock(mutex_);
    if (fired_.empty()) io::raise_event(event_);
    fired_.push_back(signal);
  }

  std::vector<Signal> take() {
    const std::scoped_lock lock(mutex_);
    io::clear_event(event_);
    return std::exchange(fired_, {});
  }

 private:
  io::Fd event_ = io::make_event();
  std::mutex mutex_;
  std::vector<Signal> fired_;
};

/// This records which watchers want which signals. Each request fires once. Needs outside locking.
class Watchers {
 public:
  explicit Watchers(transport::Doorbell& doorbell) : doorbell_(doorbell) {}

  void add(Signal signal, const std::shared_ptr<Watcher>& watcher) {
    auto& list = waiting_[signal];
    if (list.empty()) doorbell_.add_watchers(signal, 1);
    std::erase_if(list, [&](const auto& old) { return old.expired() || old.lock() == watcher; });
    list.push_back(watcher);
  }

  void fire(Signal signal) {
    const auto entry = waiting_.extract(signal);
    if (!entry) return;
    doorbell_.add_watchers(signal, -1);
    for (const auto& weak : entry.mapped()) {
      if (const auto watcher = weak.lock()) watcher->fire(signal);
    }
  }

 private:
  transport::Doorbell& doorbell_;
  std::map<Signal, std::vector<std::weak_ptr<Watcher>>> waiting_;
};

}  // namespace monarch
