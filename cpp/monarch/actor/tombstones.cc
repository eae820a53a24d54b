#include "monarch/actor/tombstones.h"

namespace monarch::actor {
namespace {

void add(std::vector<Tombstones::Run>& runs, const Members& members, const ProcId& proc,
         const Failure& why) {
  if (const auto found = members.position(proc)) {
    const auto position = static_cast<std::uint32_t>(*found);
    runs.push_back({{position, position + 1}, &why});
  }
}

}  // namespace

void Tombstones::revive(const ProcId& proc) {
  inboxes_.forget_if([&](const auto& inbox, const Failure& closed) {
    return inbox.second == proc && closed.cause != Cause::stopped;
  });
}

const Failure* Tombstones::why(const ProcId& proc) const {
  if (const Failure* known = procs_.find(proc)) return known;
  for (const HostLoss& loss : hosts_) {
    if (loss.covers(proc.host)) return &loss.failure;
  }
  return nullptr;
}

const Failure* Tombstones::why(const Address& inbox) const {
  const Failure* closed = inboxes_.find({inbox.inbox, inbox.proc});
  return closed != nullptr ? closed : why(inbox.proc);
}

std::vector<Tombstones::Run> Tombstones::lost_procs(const Members& members) const {
  std::vector<Run> runs;
  const auto& all = procs_.entries();
  for (auto at = all.lower_bound({.mesh = members.mesh});
       at != all.end() && at->first.mesh == members.mesh; ++at) {
    add(runs, members, at->first, at->second);
  }
  for (const HostLoss& loss : hosts_) {
    const Ranges lost = loss.positions_in(members);
    for (const Ranges::Span span : lost.spans()) runs.emplace_back(span, &loss.failure);
  }
  return runs;
}

std::vector<Tombstones::Run> Tombstones::closed_or_lost(const Members& members) const {
  std::vector<Run> runs;
  const auto& all = inboxes_.entries();
  for (auto at = all.lower_bound({members.inbox, {}});
       at != all.end() && at->first.first == members.inbox; ++at) {
    add(runs, members, at->first.second, at->second);
  }
  for (const Run& run : lost_procs(members)) runs.push_back(run);
  return runs;
}

}  // namespace monarch::actor
