#pragma once

#include <functional>
#include <vector>

#include "monarch/bulk/pipe.h"
#include "monarch/transport/doorbell.h"

namespace monarch::bulk {

/// A waiter blocks one thread on any number of pipes.
class Waiter {
 public:
  /// Ends a sleep. Any thread.
  void wake() const { io::raise_event(bell_); }

  /// Calls `step`, which uses only `pipes` and may add to them, until it returns true. It polls
  /// briefly, then sleeps. `check` is called after each sleep, and so at least once in
  /// `check_interval`. Either may throw.
  template <class Step, class Check>
  void until(const std::vector<Pipe*>& pipes, Step step, const Check& check,
             Duration check_interval = std::chrono::milliseconds(50)) {
    if (step()) return;
    const Instant polling_end = Clock::now() + kPollWindow;
    for (Instant now = Clock::now(); (now = transport::yield_briefly(now)) < polling_end;) {
      if (step()) return;
    }
    while (!step_or_sleep(pipes, std::ref(step), check_interval)) {
      if (step()) return;
      check();
    }
  }

  /// Calls `step` with the pipes' state brought up to date, and never sleeps.
  void poll_once(const std::vector<Pipe*>& pipes, const std::function<bool()>& step) {
    if (!step_or_sleep(pipes, step, Duration(0))) step();
  }

 private:
  static constexpr Duration kPollWindow = std::chrono::microseconds(200);

  bool step_or_sleep(const std::vector<Pipe*>& pipes, const std::function<bool()>& step,
                     Duration check_interval);

  io::Fd bell_ = io::make_event();
  std::vector<pollfd> interests_;
};

}  // namespace monarch::bulk
