// The agent's part in a pre-emption: it tells the procs, and kills those that overrun.

#include <algorithm>

#include "monarch/host/agent.h"
#include "monarch/host/reports.h"

namespace monarch::host {

void Agent::preempt(const ProcId& from, const control::Preempt& request) {
  for (auto& [id, mesh] : meshes_) {
    if (id == kGatewayMesh || mesh.grace_ends != kNever) continue;
    const Duration grace = mesh.spec.limits.preemption_grace;
    mesh.preempted_by = request.signal;
    mesh.grace_ends = Clock::now() + grace;
    ticker_.fire_by(mesh.grace_ends);
    for (auto& [rank, proc] : mesh.procs) {
      if (!proc.reported_in) continue;
      proc.preemption_state = PreemptionState::told;
      link_broker_.send({host_, id, rank}, control::Notice{request.signal, grace});
    }
  }
  if (request.call != kNoCall) preemptions_.emplace_back(from, request.call);
  answer_preemptions();
}

void Agent::answer_preemptions() {
  if (preemptions_.empty()) return;
  const auto is_told = [](const auto& entry) {
    return entry.second.preemption_state == PreemptionState::told;
  };
  for (const auto& [id, mesh] : meshes_) {
    if (std::ranges::any_of(mesh.procs, is_told)) return;
  }
  for (const auto& [from, call] : std::exchange(preemptions_, {})) {
    link_broker_.send(from, control::Done{call});
  }
}

// The warning is needed because a host that is leaving reports no single proc.
void Agent::end_grace(Mesh& mesh) {
  mesh.grace_ends = kNever;
  const std::string summary =
      text("was killed, since it was not done ", in_seconds(mesh.spec.limits.preemption_grace),
           " s after ", signal_name(mesh.preempted_by), " (see preemption_grace)");
  for (const auto& [rank, proc] : mesh.procs) {
    if (proc.preemption_state == PreemptionState::unconcerned) continue;
    output_.warn(text(name_of(mesh, rank, proc.pid), " ", summary));
    kill({host_, mesh.spec.procs.mesh, rank}, {.cause = Cause::died, .summary = summary});
  }
}

}  // namespace monarch::host
