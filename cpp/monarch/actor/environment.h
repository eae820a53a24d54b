#pragma once

#include "monarch/base/ids.h"
#include "monarch/base/time.h"
#include "monarch/wire/control.h"
#include "monarch/wire/message.h"

namespace monarch::actor {

/// The environment gives a proc's protocol code its clock and I/O. The runtime provides one, and so
/// does the simulator. No method blocks or calls back in.
class Environment {
 public:
  virtual ~Environment() = default;

  virtual Instant now() = 0;
  /// Delivers once and in order for each `to`, which is near, or this proc. If `to` ends, or
  /// already has, that is reported after the last message from it.
  virtual void transmit(const ProcId& to, Message message) = 0;
  /// Wakes whatever waits for `signal`.
  virtual void notify(Signal signal) = 0;
  /// Asks for a `tick` no later than `when`.
  virtual void tick_by(Instant when) = 0;
  /// For this host's agent, whose answers, if any, are news of procs.
  virtual void tell_agent(const control::ToAgent& request) = 0;
  /// Records what an actor is running, for a report of this proc's death. Empty means nothing.
  virtual void show_activity(InboxId actor, std::string_view name, std::string_view method) = 0;
  virtual void forget_activity(InboxId actor) = 0;
  /// Tells the user.
  virtual void warn(const std::string& line) = 0;
};

}  // namespace monarch::actor
