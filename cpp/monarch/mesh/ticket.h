#pragma once

#include <limits>
#include <memory>

#include "monarch/mesh/runtime.h"

namespace monarch {

/// A channel is an inbox for values instead of requests. It is open for as long as this object
/// lives.
class Channel {
 public:
  /// With `once`, it closes when its first message is taken.
  Channel(std::shared_ptr<Runtime> runtime, bool once);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  Port port() const { return {runtime_->self(), kNoCall, inbox_, kNoRank}; }

 private:
  friend class Ticket;

  std::shared_ptr<Runtime> runtime_;
  InboxId inbox_;
  bool once_;
};

/// A ticket is the native side of a future. It waits for the end of a call, some of its replies, or
/// a channel's next message. Copies share their state, and any thread may use them.
class Ticket {
 public:
  Ticket(std::shared_ptr<Runtime> runtime, std::shared_ptr<actor::Call> call);
  /// Takes a message only while somebody looks, so a wait that was given up loses none.
  explicit Ticket(std::shared_ptr<Channel> channel);

  /// Ready as soon as the call has `count` replies.
  Ticket for_replies(std::size_t count) const;

  bool ready() const;
  /// Returns false instead of going to sleep.
  bool poll() const;
  /// False at the deadline.
  bool wait(const WaitOptions& wait_options) const;
  /// Tells inspections whether something waits for the call. `wait` does that itself.
  void set_awaited(bool awaited) const;
  Signal signal() const;
  void watch(const std::shared_ptr<Watcher>& watcher) const;
  /// False if it is too late, or this is a stop.
  bool cancel() const;
  /// Asks a callee that has not answered what it is doing. Empty if there is none to ask.
  std::string explain_delay() const;

  std::vector<actor::Reply> replies_so_far() const;

  // Once it is ready:

  bool cancelled() const { return !has_replies() && call_->cancelled; }
  const Failure* failure() const { return has_replies() ? nullptr : call_->failure.get(); }
  /// Lets what the callees printed be shown first, if that is quick.
  void catch_up_on_output() const { runtime_->catch_up_on_output(); }
  /// The last reply that it waited for.
  actor::Reply reply() const;
  /// Only if it waited for the end of the call.
  const std::vector<actor::Reply>& replies() const { return call_->replies; }

 private:
  static constexpr std::size_t kAll = std::numeric_limits<std::size_t>::max();

  bool is_ready(supervision::Node& node) const;
  bool has_replies() const;

  std::shared_ptr<Runtime> runtime_;
  std::shared_ptr<actor::Call> call_;
  std::shared_ptr<Channel> channel_;
  std::size_t needed_ = kAll;
};

}  // namespace monarch
