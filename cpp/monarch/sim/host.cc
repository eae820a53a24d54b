#include "monarch/sim/host.h"

#include "monarch/base/overloaded.h"
#include "monarch/sim/cluster.h"

namespace monarch::sim {
namespace {

using namespace std::chrono_literals;

constexpr Duration kRequestDelayMax = 20ms;
constexpr Duration kStartDelayMax = 200ms;
constexpr Duration kOrphanGrace = 2s;
constexpr Duration kUnknownProcTimeout = 30s;

}  // namespace

std::shared_ptr<Process> Host::process(const ProcId& proc) const {
  if (proc.mesh == kGatewayMesh) return gateway;
  const auto* found = find(procs_, proc);
  return found != nullptr ? *found : nullptr;
}

Host::Procs Host::members(MeshId mesh) const {
  Procs found;
  for (const auto& [proc, member] : procs_) {
    if (proc.mesh == mesh) found.push_back(member);
  }
  return found;
}

bool Host::hold_if_unknown(Process& sender, const ProcId& to, const Message& message) {
  if (process(to) || ended_.contains(to)) return false;
  held_[to].emplace_back(sender.shared_from_this(), message);
  cluster.time.after(kUnknownProcTimeout, [this, to] {
    if (held_.contains(to)) ended_[to] = {.report = "the proc ended long ago"};
    release_held(to);
  });
  return true;
}

void Host::release_held(const ProcId& to) {
  const auto entry = held_.extract(to);
  if (!entry) return;
  for (const auto& [sender, message] : entry.mapped()) {
    if (sender->alive) sender->send(to, message);
  }
}

Proc& Host::start(const ProcId& proc, Duration delay) {
  Proc& started = *(procs_[proc] = std::make_shared<Proc>(*this, proc));
  started.freeze(delay);
  if (const Mesh* mesh = find(meshes_, proc.mesh)) {
    for (const ProcId& listener : {mesh->owner, mesh->requester}) {
      if (const auto here = listener.host == id ? process(listener) : nullptr)
        started.subscribe(*here);
    }
  }
  cluster.program.started(started);
  release_held(proc);
  return started;
}

void Host::request(const ProcId& from, const control::ToAgent& request) {
  Timeline& time = cluster.time;
  const auto soon = [&](const auto& action) { time.after(time.jitter(kRequestDelayMax), action); };
  const auto here = [&](const Members& procs) {
    std::set<ProcId> found;
    HostLoss{id, Ranges::only(index_of(id)), {}}.list(procs, found);
    return found;
  };
  std::visit(Overloaded{[&](const control::SpawnProcs& spec) {
                          meshes_[spec.procs.mesh] = {
                              spec.owner, from, supervision::Restarts(spec.restart), spec.round};
                          for (const ProcId& proc : here(spec.procs)) {
                            if (spec.ended.contains(proc.rank)) {
                              ended_[proc] = spec.why_ended;
                              release_held(proc);
                            } else {
                              start(proc, time.jitter(kStartDelayMax));
                            }
                          }
                        },
                        [&](const control::Regroup& regroup) {
                          soon([this, regroup] {
                            Mesh* mesh = find(meshes_, regroup.mesh);
                            if (mesh == nullptr || mesh->round >= regroup.round ||
                                mesh->restarts.policy().restarts_max == 0)
                              return;
                            mesh->round = regroup.round;
                            replace(members(regroup.mesh), nullptr, Cause::stopped, 0s);
                          });
                        },
                        [&](const control::EndProcs& end) {
                          soon([this, end] { end_mesh(end.mesh, end.by_force); });
                        },
                        [&](const control::Orphan& orphan) { stop_orphan(orphan.mesh); },
                        [](const auto&) {}},
             request);
}

void Host::end(Proc& proc, Cause cause) {
  if (!proc.alive) return;
  supervision::Restarts& restarts = meshes_.at(proc.id.mesh).restarts;
  const auto delay =
      cause == Cause::died ? restarts.grant(proc.id.rank, proc.time.now()) : std::nullopt;
  if (delay) ++meshes_.at(proc.id.mesh).round;
  Procs ending{procs_.at(proc.id)};
  for (const auto& other : members(proc.id.mesh)) {
    if (delay && restarts.policy().together && other != ending[0]) ending.push_back(other);
  }
  replace(ending, &proc, cause, delay);
}

void Host::replace(const Procs& ending, const Process* culprit, Cause cause,
                   std::optional<Duration> delay) {
  for (const auto& dead : ending) {
    dead->die(dead.get() == culprit && cause == Cause::died);
    procs_.erase(dead->id);
  }
  for (const auto& dead : ending) {
    const Failure why{.cause = dead.get() == culprit ? cause : Cause::stopped,
                      .report = "ended",
                      .restarting = delay.has_value(),
                      .round = meshes_.at(dead->id.mesh).round};
    if (!delay) ended_[dead->id] = why;
    cluster.program.ended(*dead, why);
    dead->announce(why);
    for (const auto& [mesh, state] : meshes_) {
      if (state.owner == dead->id) stop_orphan(mesh);
    }
  }
  for (const auto& dead : ending) {
    if (delay) start(dead->id, *delay + cluster.time.jitter(kStartDelayMax));
  }
}

void Host::abandon(Cause cause) {
  for (auto& [mesh, state] : meshes_) {
    state.restarts.forbid();
    if (cause == Cause::stopped) stop_orphan(mesh);
  }
  while (cause != Cause::stopped && !procs_.empty()) end(*procs_.begin()->second, Cause::died);
}

void Host::stop_orphan(MeshId mesh) {
  meshes_.at(mesh).restarts.forbid();
  for (const auto& proc : members(mesh)) {
    proc->later(cluster.time.jitter(kRequestDelayMax), [orphan = proc.get()] {
      orphan->node.stop_proc({"its owner ended", kOrphanGrace / 2, true});
    });
  }
  cluster.time.after(kOrphanGrace, [this, mesh] { end_mesh(mesh, true); });
}

void Host::end_mesh(MeshId mesh, bool by_force) {
  if (Mesh* known = find(meshes_, mesh)) known->restarts.forbid();
  for (const auto& proc : members(mesh)) {
    if (by_force) end(*proc, Cause::stopped);
  }
}

}  // namespace monarch::sim
