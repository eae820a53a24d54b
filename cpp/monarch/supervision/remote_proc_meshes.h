#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "monarch/actor/node_context.h"

namespace monarch::supervision {

/// This decides what no single agent can about the proc meshes that this proc has started on other
/// hosts: moving a lost host's procs to its spare, and restarting the ranks of several hosts
/// together.
class RemoteProcMeshes {
 public:
  explicit RemoteProcMeshes(actor::NodeContext& context) : context_(context) {}

  void start(const control::SpawnProcs& request);
  /// Call it before the procs' losses are admitted. Those `for_good` are not started again.
  void move_to_spare(const HostLoss& loss, const std::set<ProcId>& for_good);
  /// Returns the losses to act on now. Those of ranks that restart together come all at once, the
  /// first cause first, so that no call and no constructor meets both old ranks and new.
  std::vector<control::ProcLoss> admit(control::ProcLoss loss);

  bool spans_hosts(MeshId mesh) const { return meshes_.contains(mesh); }
  bool is_regrouping(MeshId mesh) const { return !meshes_.at(mesh).held.empty(); }
  bool any_regrouping() const {
    return std::ranges::any_of(meshes_,
                               [](const auto& entry) { return !entry.second.held.empty(); });
  }
  template <class Wanted>
  void keep_only(Wanted wanted) {
    std::erase_if(meshes_, [&](const auto& entry) { return !wanted(entry.first); });
  }

 private:
  struct Mesh {
    control::SpawnProcs request;  // with the round that all ranks are to reach
    std::vector<control::ProcLoss> held;
    Ranges ready;  // ranks that have reached it, or have ended for good
  };

  void begin_round(Mesh& mesh, std::uint32_t round, const std::string& cause);

  actor::NodeContext& context_;
  std::map<MeshId, Mesh> meshes_;
};

}  // namespace monarch::supervision
