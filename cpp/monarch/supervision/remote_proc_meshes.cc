#include "monarch/supervision/remote_proc_meshes.h"

#include <algorithm>

#include "monarch/base/recent.h"

namespace monarch::supervision {
namespace {

// On one host, the agent does it alone.
bool regroups(const control::SpawnProcs& request) {
  return request.restart.together && request.procs.per_host != 0;
}

}  // namespace

void RemoteProcMeshes::start(const control::SpawnProcs& request) {
  const Members& procs = request.procs;
  if (procs.restartable) context_.keep_hosts_of(procs);
  context_.tell_agents(procs, request);
  if (procs.per_host != 0 || procs.host != context_.self.host) meshes_[procs.mesh] = {request};
}

void RemoteProcMeshes::move_to_spare(const HostLoss& loss, const std::set<ProcId>& for_good) {
  for (auto& [id, mesh] : meshes_) {
    const Ranges lost = loss.positions_in(mesh.request.procs);
    if (lost.empty()) continue;
    control::SpawnProcs& request = mesh.request;
    request.why_ended = loss.failure;
    request.why_ended.restarting = false;
    for (std::uint32_t rank = lost.first(); lost.contains(rank); ++rank) {
      if (for_good.contains(request.procs.at(rank).proc)) request.ended.add(rank, rank + 1);
    }
    if (regroups(request) && mesh.held.empty() && !lost.without(request.ended).empty()) {
      begin_round(mesh, request.round + 1,
                  text("rank ", lost.first(), ", which ", loss.failure.summary));
    }
    context_.transmit(gateway_of(request.procs.at(lost.first()).proc.host),
                      actor::for_gateway(request));
  }
}

std::vector<control::ProcLoss> RemoteProcMeshes::admit(control::ProcLoss loss) {
  Mesh* mesh = find(meshes_, loss.proc.mesh);
  if (mesh == nullptr) return {std::move(loss)};
  auto& [proc, why] = loss;
  why.restarting &= !mesh->request.ended.contains(proc.rank);
  if (!why.restarting) mesh->request.ended.add(Ranges::only(proc.rank));
  if (!regroups(mesh->request)) return {std::move(loss)};
  if (why.restarting && why.round > mesh->request.round) {
    begin_round(*mesh, why.round, text("rank ", proc.rank, ", which ", why.summary));
  }
  // Without a round it was lost with its host, and the spare starts it in the present one.
  if (!why.restarting || why.round == 0 || why.round == mesh->request.round)
    mesh->ready.add(Ranges::only(proc.rank));
  if (mesh->held.empty() && !why.restarting) return {std::move(loss)};
  mesh->held.push_back(std::move(loss));
  if (mesh->ready.count() < mesh->request.procs.count()) return {};
  std::stable_partition(mesh->held.begin(), mesh->held.end(), [](const control::ProcLoss& held) {
    return held.failure.restarting && held.failure.cause != Cause::stopped;
  });
  return std::exchange(mesh->held, {});
}

void RemoteProcMeshes::begin_round(Mesh& mesh, std::uint32_t round, const std::string& cause) {
  mesh.request.round = round;
  mesh.ready = mesh.request.ended;
  context_.tell_agents(mesh.request.procs, control::Regroup{mesh.request.procs.mesh, round, cause});
}

}  // namespace monarch::supervision
