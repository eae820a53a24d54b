#pragma once

#include <optional>
#include <string>

#include "monarch/supervision/local_actors.h"

namespace monarch {

/// All the protocol state of one proc. It has no threads, clock or I/O of its own, and needs
/// outside locking. The runtime and the simulator run this same code.
class Node {
 public:
  Node(Environment& environment, const ProcId& self, IdSource ids, const Limits& limits);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  /// Throws `Error` if the message is malformed.
  void receive(const ProcId& from, Message message);
  void proc_lost(const ProcId& proc, const Failure& why);
  void tick();

  /// Stops what the root actor owns, then the remaining actors. When nothing is left, the root
  /// inbox gets a `stop`.
  void stop_proc(const std::string& reason);
  void finish_actor(InboxId id);
  /// Ends every call and wait that is left.
  void close(const Failure& why);

  Surroundings around;
  Inboxes inboxes{around};
  Outbox outbox{around};
  OwnedMeshes owned{around, inboxes, outbox};
  LocalActors actors{around, inboxes, owned};

 private:
  void continue_stopping();

  std::string stop_reason_;
  std::shared_ptr<Call> root_stop_;
};

}  // namespace monarch
