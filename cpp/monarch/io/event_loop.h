#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "monarch/base/time.h"
#include "monarch/io/fd.h"

namespace monarch::io {

/// An event loop runs callbacks on one thread, each with `mutex()` held. Any thread that holds it
/// may use the loop's watches and timers, and no callback runs after its watch or timer is
/// destroyed.
class EventLoop {
 public:
  using Callback = std::function<void()>;

  /// `after_each` runs after every callback, still under the mutex.
  explicit EventLoop(Callback after_each = [] {});
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;
  ~EventLoop();

  /// Returns after `stop`, which any thread may call.
  void run();
  void stop();
  /// For an owner that drives the loop itself: runs one callback, if one is due or with `wait`.
  void run_one(bool wait);
  std::mutex& mutex() { return mutex_; }

 private:
  friend class Watch;
  friend class Timer;
  struct Context;

  std::mutex mutex_;
  Callback after_each_;
  std::unique_ptr<Context> context_;
};

/// A watch owns a descriptor and waits on it. Each request calls back once.
class Watch {
 public:
  Watch(EventLoop& loop, Fd fd);

  int fd() const;
  void when_readable(EventLoop::Callback callback);
  void when_writable(EventLoop::Callback callback);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// A timer calls back on its loop at a given time.
class Timer {
 public:
  Timer(EventLoop& loop, EventLoop::Callback callback);

  /// Calls back once at `when`, or earlier if it is already set for earlier.
  void fire_by(Instant when);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace monarch::io
