#pragma once

#include "monarch/sim/process.h"
#include "monarch/supervision/restarts.h"

namespace monarch::sim {

class Cluster;

/// This is a model of one host's agent. The restart policy in it is the production one.
class Host {
 public:
  Host(Cluster& cluster, HostId id) : cluster(cluster), id(id) {}

  Proc& start(const ProcId& proc, Duration delay);
  void request(const ProcId& from, const control::ToAgent& request);
  /// Ends `proc` as its agent would see it: `Cause::died` for a crash, `stopped` for an exit.
  void end(Proc& proc, Cause cause);
  /// The gateway has gone. Unless it was `stopped`, the procs are killed at once.
  void abandon(Cause cause);

  std::shared_ptr<Process> process(const ProcId& proc) const;
  const Failure* why_ended(const ProcId& proc) const { return find(ended_, proc); }
  /// A message can outrun the request for its mesh.
  bool hold_if_unknown(Process& sender, const ProcId& to, const Message& message);
  const std::map<ProcId, std::shared_ptr<Proc>>& procs() const { return procs_; }

  Cluster& cluster;
  const HostId id;
  std::shared_ptr<Process> gateway;

 private:
  struct Mesh {
    ProcId owner;
    ProcId requester;
    supervision::Restarts restarts;
    std::uint32_t round = 0;
  };
  using Procs = std::vector<std::shared_ptr<Proc>>;

  Procs members(MeshId mesh) const;
  void replace(const Procs& ending, const Process* culprit, Cause cause,
               std::optional<Duration> delay);
  void stop_orphan(MeshId mesh);
  void end_mesh(MeshId mesh, bool by_force);
  void release_held(const ProcId& to);

  std::map<ProcId, std::shared_ptr<Proc>> procs_;
  std::map<ProcId, Failure> ended_;
  std::map<MeshId, Mesh> meshes_;
  std::map<ProcId, std::vector<std::pair<std::shared_ptr<Process>, Message>>> held_;
};

}  // namespace monarch::sim
