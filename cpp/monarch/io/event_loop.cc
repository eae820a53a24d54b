#include "monarch/io/event_loop.h"

// Boost 1.74's Asio uses std::exchange without including it.
#include <utility>
// Asio stays in this one file: it is slow to compile.
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/steady_timer.hpp>

namespace monarch::io {

namespace asio = boost::asio;

struct EventLoop::Context {
  asio::io_context io;

  // A completion handler that calls `callback` unless its owner is gone by then.
  static auto handler(EventLoop& loop, std::weak_ptr<void> owner, Callback callback) {
    return [&loop, owner = std::move(owner),
            callback = std::move(callback)](const boost::system::error_code& error) {
      if (error == asio::error::operation_aborted) return;
      const std::scoped_lock lock(loop.mutex_);
      if (owner.expired()) return;
      callback();
      loop.after_each_();
    };
  }
};

EventLoop::EventLoop(Callback after_each)
    : after_each_(std::move(after_each)), context_(std::make_unique<Context>()) {}

EventLoop::~EventLoop() = default;

void EventLoop::run() {
  const auto work = asio::make_work_guard(context_->io);
  context_->io.run();
}

void EventLoop::run_one(bool wait) {
  context_->io.restart();
  if (wait) {
    context_->io.run_one();
  } else {
    context_->io.poll_one();
  }
}

void EventLoop::stop() { context_->io.stop(); }

struct Watch::State {
  EventLoop& loop;
  asio::posix::stream_descriptor descriptor;
};

Watch::Watch(EventLoop& loop, Fd fd)
    : state_(new State{loop, asio::posix::stream_descriptor(loop.context_->io, fd.get())}) {
  fd.release();
}

int Watch::fd() const { return state_->descriptor.native_handle(); }

void Watch::when_readable(EventLoop::Callback callback) {
  state_->descriptor.async_wait(
      asio::posix::descriptor_base::wait_read,
      EventLoop::Context::handler(state_->loop, state_, std::move(callback)));
}

void Watch::when_writable(EventLoop::Callback callback) {
  state_->descriptor.async_wait(
      asio::posix::descriptor_base::wait_write,
      EventLoop::Context::handler(state_->loop, state_, std::move(callback)));
}

struct Timer::State {
  EventLoop& loop;
  asio::steady_timer timer;
  EventLoop::Callback callback;
  Instant due = kNever;
};

Timer::Timer(EventLoop& loop, EventLoop::Callback callback)
    : state_(new State{loop, asio::steady_timer(loop.context_->io), std::move(callback)}) {}

void Timer::fire_by(Instant when) {
  if (when >= state_->due) return;
  state_->due = when;
  state_->timer.expires_at(when);
  state_->timer.async_wait(
      EventLoop::Context::handler(state_->loop, state_, [state = state_.get()] {
        state->due = kNever;
        // A copy, because the callback may destroy its own timer.
        const EventLoop::Callback callback = state->callback;
        callback();
      }));
}

}  // namespace monarch::io
