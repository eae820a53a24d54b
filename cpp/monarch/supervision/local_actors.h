#pragma once

#include <map>
#include <string>

#include "monarch/supervision/owned_meshes.h"

namespace monarch {

/// The actor's side of supervision: the lives of the actors in this proc.
///
/// The root inbox gets each `spawn` as a notice. Whoever runs the actor then takes its mail until a
/// `stop`, stops what it owns, cleans up and calls `finish`.
class LocalActors {
 public:
  LocalActors(Surroundings& around, Inboxes& inboxes, OwnedMeshes& owned)
      : around_(around), inboxes_(inboxes), owned_(owned) {}

  void spawn(const ProcId& owner, Message message);
  /// Lets the actor read the mail that it has. After `stop_timeout` it is abandoned.
  void stop(InboxId id, const std::string& reason);
  /// Stops those whose owners are in other procs, and later ones as they arrive.
  void stop_all(const std::string& reason);
  /// Drops its mail, and tells its owner and then its callers. Only the first failure counts.
  void fail(InboxId id, const Failure& why);
  /// From now it has `cleanup_timeout`, and then fails and is abandoned.
  void begin_cleanup(InboxId id);
  void finish(InboxId id);
  bool empty() const { return actors_.empty(); }
  /// True if some actor's code may still be running, although it is counted as stopped.
  bool any_abandoned() const { return any_abandoned_; }

  void proc_lost(const ProcId& proc);
  void tick(Instant now);

 private:
  struct Actor {
    std::optional<ProcId> owner;  // empty once it has ended
    std::string name;
    Failure stopped;
    Instant deadline = kNever;
    bool failed = false;
    bool cleaning_up = false;
  };

  void set_deadline(Actor& actor, Duration timeout);
  void tell_owner(const Actor& actor, Message message);

  Surroundings& around_;
  Inboxes& inboxes_;
  OwnedMeshes& owned_;
  std::map<InboxId, Actor> actors_;
  std::optional<std::string> stopping_all_;
  bool any_abandoned_ = false;
};

}  // namespace monarch
