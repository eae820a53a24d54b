#pragma once

#include "monarch/base/ids.h"
#include "monarch/base/limits.h"
#include "monarch/base/time.h"
#include "monarch/wire/message.h"

namespace monarch {

/// All that protocol code knows of the world: the runtime provides one, and so does the simulator.
/// No method blocks or calls back in.
class Environment {
 public:
  virtual ~Environment() = default;

  virtual Instant now() = 0;
  /// Delivers once and in order for each `to`, which may be this proc. If `to` ends, or already
  /// has, that is reported after the last message from it.
  virtual void transmit(const ProcId& to, Message message) = 0;
  /// Wakes whatever waits for `signal`.
  virtual void notify(Signal signal) = 0;
  /// Asks for a `tick` no later than `when`.
  virtual void tick_by(Instant when) = 0;
  /// Ends the restarts in `mesh`, and `by_force` its procs too.
  virtual void end_procs(HostId host, MeshId mesh, bool by_force) = 0;
  /// Records what an actor is running, for a report of this proc's death. Empty means nothing.
  virtual void show_activity(InboxId actor, std::string_view name, std::string_view method) = 0;
  virtual void forget_activity(InboxId actor) = 0;
  /// Tells the user.
  virtual void warn(const std::string& line) = 0;
};

/// What the state machines of one proc have in common.
struct Surroundings {
  Environment& environment;
  ProcId self;
  IdSource ids;
  Limits limits;
};

}  // namespace monarch
