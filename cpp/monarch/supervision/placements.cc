#include "monarch/supervision/placements.h"

#include <algorithm>

#include "monarch/base/recent.h"

namespace monarch {

void Placements::start(const control::SpawnProcs& request) {
  const Members& procs = request.procs;
  around_.tell_agents(procs, request);
  if (procs.per_host != 0 || procs.host != around_.self.host) meshes_[procs.mesh] = {request};
}

void Placements::move_to_spare(const HostLoss& loss, const std::set<ProcId>& for_good) {
  for (const auto& [id, mesh] : meshes_) {
    const Ranges lost = loss.positions_in(mesh.request.procs);
    if (lost.empty()) continue;
    const ProcId first = mesh.request.procs.at(lost.first()).proc;
    control::ToAgent order = control::Bury{mesh.request.procs, loss.failure};
    if (!for_good.contains(first)) {
      const std::uint32_t* held = find(mesh.held_by_rank, first.rank);
      order.emplace<control::SpawnProcs>(mesh.request).round += 1 + (held != nullptr ? *held : 0);
    }
    around_.transmit(gateway_of(first.host), for_gateway(order));
  }
}

std::vector<control::Loss> Placements::admit(control::Loss loss) {
  Mesh* mesh = find(meshes_, loss.proc.mesh);
  if (mesh == nullptr || !mesh->request.restart.together || mesh->request.procs.per_host == 0) {
    return {std::move(loss)};
  }
  std::vector<control::Loss> due;
  const std::uint32_t rank = loss.proc.rank;
  if (mesh->ended.contains(rank) ||
      (!loss.failure.restarting && !mesh->held_by_rank.contains(rank))) {
    mesh->ended.insert(rank);
    due.push_back(std::move(loss));
  } else {
    ++mesh->held_by_rank[rank];
    mesh->held.push_back(std::move(loss));
    if (mesh->held.size() == 1) begin_round(*mesh);
  }
  while (!mesh->held.empty() &&
         std::ssize(mesh->held_by_rank) + std::ssize(mesh->ended) == mesh->request.procs.count()) {
    end_round(*mesh, due);
    if (!mesh->held.empty()) begin_round(*mesh);
  }
  return due;
}

void Placements::begin_round(const Mesh& mesh) {
  const auto& [proc, why] = mesh.held.front();
  around_.tell_agents(mesh.request.procs,
                      control::Regroup{proc.mesh, mesh.request.round,
                                       text("rank ", proc.rank, ", which ", why.summary)});
}

// Takes each rank's first loss, and its last if no other lies between.
void Placements::end_round(Mesh& mesh, std::vector<control::Loss>& due) {
  ++mesh.request.round;
  const auto begin = std::ssize(due);
  std::map<std::uint32_t, std::uint32_t> later;
  std::set<std::uint32_t> taken;
  for (control::Loss& loss : std::exchange(mesh.held, {})) {
    const std::uint32_t rank = loss.proc.rank;
    if (taken.insert(rank).second || (!loss.failure.restarting && !later.contains(rank))) {
      if (!loss.failure.restarting) mesh.ended.insert(rank);
      due.push_back(std::move(loss));
    } else {
      ++later[rank];
      mesh.held.push_back(std::move(loss));
    }
  }
  mesh.held_by_rank = std::move(later);
  std::stable_partition(due.begin() + begin, due.end(), [&](const control::Loss& loss) {
    return loss.failure.restarting && loss.failure.cause != Cause::stopped;
  });
}

}  // namespace monarch
