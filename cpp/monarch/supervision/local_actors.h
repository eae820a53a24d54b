#pragma once

#include <map>
#include <string>

#include "monarch/supervision/owned_meshes.h"

namespace monarch::supervision {

/// This is the actor's side of supervision: it starts, stops and fails the actors in this proc.
///
/// The root inbox gets each `spawn` as a notice. Whoever runs the actor then takes its mail until a
/// `stop`, and calls `stop_owned`, `begin_cleanup` and `finish`.
class LocalActors {
 public:
  LocalActors(actor::NodeContext& context, actor::Inboxes& inboxes, OwnedMeshes& owned)
      : context_(context), inboxes_(inboxes), owned_(owned) {}

  void spawn(const ProcId& owner, Message message);
  /// Lets the actor read the mail that it has. After the time-out it is abandoned.
  void stop(InboxId id, const StopRequest& request);
  /// Stops those whose owners are in other procs, and later ones as they arrive.
  void stop_all(const StopRequest& request);
  /// Drops its mail, and tells its owner and then its callers. Only the first failure counts.
  void fail(InboxId id, Failure why);

  std::shared_ptr<actor::Call> stop_owned(InboxId id);
  /// From now it has `cleanup_timeout`, and then fails and is abandoned.
  void begin_cleanup(InboxId id);
  void finish(InboxId id);

  bool empty() const { return actors_.empty(); }
  /// True if some actor's code may still be running, although it is counted as stopped.
  bool any_abandoned() const { return any_abandoned_; }

  void proc_lost(const ProcId& proc);
  void list_peers(const HostLoss& loss, std::set<ProcId>& found) const;
  void tick(Instant now);

 private:
  struct Actor {
    std::optional<ProcId> owner;  // empty once it has ended
    std::string name;
    std::optional<StopRequest> stop;  // the one that set the deadline
    Instant deadline = kNever;
    bool failed = false;
    bool cleaning_up = false;
  };

  void allow(Actor& actor, const StopRequest& request);
  static Failure stopped(const Actor& actor);
  StopRequest for_owned(const Actor* actor) const;
  void tell_owner(const Actor& actor, Message message);

  actor::NodeContext& context_;
  actor::Inboxes& inboxes_;
  OwnedMeshes& owned_;
  std::map<InboxId, Actor> actors_;
  Recent<InboxId, bool> finished_;
  std::optional<StopRequest> stopping_all_;
  bool any_abandoned_ = false;
};

}  // namespace monarch::supervision
