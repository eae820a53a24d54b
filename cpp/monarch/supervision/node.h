#pragma once

#include <optional>
#include <string>

#include "monarch/supervision/cause_order.h"
#include "monarch/supervision/local_actors.h"
#include "monarch/supervision/remote_proc_meshes.h"

namespace monarch::supervision {

/// A node is all the protocol state of one proc. It has no threads, clock or I/O of its own, and
/// needs outside locking. The runtime and the simulator run this same code.
class Node {
 public:
  Node(actor::Environment& environment, const ProcId& self, IdSource ids, const Limits& limits);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  /// Throws `Error` if the message is malformed.
  void receive(const ProcId& from, Message message);
  void proc_dying(const ProcId& proc) { causes_.suspect(proc); }
  void proc_lost(const ProcId& proc, const Failure& why);
  void tick();

  /// Starts `extent.count()` procs, as many on each of `hosts`, and returns at once. It fills in
  /// the request's limits, owner and procs. Throws if the mesh is empty or too large.
  Members spawn_procs(InboxId owner, const Members& hosts, const Extent& extent,
                      control::SpawnProcs request);

  /// A request with the configured time-out.
  StopRequest stop_request(std::string reason) const;
  /// Stops what the root actor owns, then the remaining actors. When nothing is left, the root
  /// inbox gets a `stop`. Asking again can shorten the time-outs.
  void stop_proc(const StopRequest& request);
  void finish_actor(InboxId id);
  /// Ends every call and wait that is left.
  void close(const Failure& why);

  actor::NodeContext context;
  actor::Inboxes inboxes{context};
  actor::Outbox outbox{context};
  OwnedMeshes owned{context, inboxes, outbox};
  LocalActors actors{context, inboxes, owned};
  /// In the controller: hosts that wait for a worker. Its root inbox gets a `hosts_lost` for each.
  Ranges vacancies;

 private:
  void take(const ProcId& from, Message message);
  void hosts_lost(const HostLoss& loss);
  void admit(const ProcId& proc, const Failure& why);
  void act_on(const ProcId& proc, const Failure& why);
  void pass_on(actor::Delivery notice);
  void advance();

  CauseOrder causes_{context.environment};
  RemoteProcMeshes remote_meshes_{context};
  StopRequest stop_request_;
  std::shared_ptr<actor::Call> root_stop_;
};

}  // namespace monarch::supervision
