#include "monarch/supervision/owned_meshes.h"

#include <algorithm>
#include <set>

#include "monarch/wire/codec.h"

namespace monarch::supervision {
namespace {

// A member's own proc abandons it when its time is up. Its owner waits this much longer to hear.
constexpr Duration kStopSlack = std::chrono::seconds(1);

}  // namespace

OwnedId owned_id(const Members& members) {
  return members.inbox == kRootInbox ? OwnedId{static_cast<std::uint64_t>(members.mesh)}
                                     : OwnedId{static_cast<std::uint64_t>(members.inbox)};
}

OwnedMeshes::Mesh& OwnedMeshes::add(InboxId owner, SpawnInfo spawn_info, const Members& members) {
  return meshes_[owned_id(members)] = {.owner = owner,
                                       .spawn_info = std::move(spawn_info),
                                       .members = members,
                                       .health = std::vector(members.count(), Health::alive),
                                       .remaining = members.count()};
}

void OwnedMeshes::adopt_procs(InboxId owner, std::string name, const Members& procs) {
  Mesh& mesh = add(owner, {std::move(name), "", procs.view.extent()}, procs);
  count_out_the_lost(mesh);
  if (procs.per_host == 0) watch(procs);
  advance();
}

// A link makes the environment report a proc's end even if its agent dies. The reply is ignored.
void OwnedMeshes::watch(const Members& procs) {
  if (context_.is_near(procs.host)) context_.transmit(procs, {.header = {.kind = Kind::probe}});
}

void OwnedMeshes::count_out_the_lost(Mesh& mesh) {
  for (const auto& [span, why] : outbox_.tombstones().lost_procs(mesh.members)) {
    for (Index i = span.begin; i < span.end; ++i) {
      if (!mesh.is_procs()) report(mesh, i, *why);
      mark_gone(mesh, i);
    }
  }
}

InboxId OwnedMeshes::spawn_actors(InboxId owner, std::string name, std::string type, Members procs,
                                  const Buffer& constructor) {
  outbox_.check_size(constructor.size());
  check_name(name + type);
  procs.inbox = context_.ids.next<InboxId>();
  Mesh& mesh = add(owner, {std::move(name), std::move(type), procs.view.extent()}, procs);
  if (procs.restartable) mesh.constructor = constructor;
  count_out_the_lost(mesh);
  // While the procs regroup, each gets its constructor when that is over.
  if (!outbox_.send_queues().is_paused(procs.mesh))
    send_to_the_rest(mesh, spawn_message(mesh, constructor));
  advance();
  return procs.inbox;
}

Message OwnedMeshes::spawn_message(const Mesh& mesh, const Buffer& constructor) {
  return {.header = {.kind = Kind::spawn, .flags = kSharedBody, .inbox = mesh.members.inbox},
          .route = encode(mesh.spawn_info),
          .body = constructor};
}

Message OwnedMeshes::stop_message(const Mesh& mesh, const StopRequest& request) {
  return {.header = {.kind = mesh.is_procs() ? Kind::stop_proc : Kind::stop,
                     .inbox = mesh.members.inbox},
          .route = encode(request)};
}

void OwnedMeshes::send(const Mesh& mesh, Index position, Message message) {
  message.header.rank = static_cast<std::uint32_t>(position);
  context_.transmit(mesh.members.at(position).proc, std::move(message));
}

// A cast also goes to those that are gone, where it does nothing.
void OwnedMeshes::send_to_the_rest(const Mesh& mesh, const Message& message) {
  if (context_.needs_cast(mesh.members)) return context_.transmit(mesh.members, message);
  for (Index i = 0; i < mesh.members.count(); ++i) {
    if (mesh.health[i] != Health::gone) send(mesh, i, message);
  }
}

std::shared_ptr<actor::Call> OwnedMeshes::stop(const std::vector<OwnedId>& targets,
                                               const StopRequest& request,
                                               std::function<void()> then) {
  std::vector<OwnedId> ids;
  for (const auto& entry : meshes_) {
    const Mesh& mesh = entry.second;
    const bool wanted = std::ranges::any_of(targets, [&](OwnedId id) {
      const Mesh* target = find(meshes_, id);
      return target == &mesh ||
             (target != nullptr && target->is_procs() &&
              mesh.members.mesh == target->members.mesh && mesh.owner == target->owner);
    });
    if (wanted) ids.push_back(entry.first);
  }
  return stop_in_turn(std::move(ids), request, std::move(then));
}

std::vector<OwnedId> OwnedMeshes::procs_on(const Members& hosts) const {
  std::vector<OwnedId> ids;
  for (const auto& [id, mesh] : meshes_) {
    if (mesh.is_procs() && hosts.position(gateway_of(mesh.members.at(0).proc.host)))
      ids.push_back(id);
  }
  return ids;
}

std::shared_ptr<actor::Call> OwnedMeshes::stop_all(InboxId owner, const StopRequest& request) {
  std::vector<OwnedId> ids;
  for (const auto& [id, mesh] : meshes_) {
    if (mesh.owner == owner) ids.push_back(id);
  }
  return stop_in_turn(std::move(ids), request);
}

// Stops the last of `ids` first.
std::shared_ptr<actor::Call> OwnedMeshes::stop_in_turn(std::vector<OwnedId> ids,
                                                       const StopRequest& request,
                                                       std::function<void()> then) {
  // Procs go last: an actor that is still stopping may own actors on newer procs.
  std::stable_partition(ids.begin(), ids.end(),
                        [&](OwnedId id) { return meshes_.at(id).is_procs(); });
  const Instant deadline = context_.environment.now() + request.timeout + kStopSlack;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    Mesh& mesh = meshes_.at(ids[i]);
    if (mesh.phase != Phase::running) {
      hasten(mesh, request);
      continue;
    }
    decide_to_stop(mesh, request);
    mesh.deadline = deadline;
    // Proc meshes need no order among themselves, and each takes a while to exit.
    for (std::size_t j = i + 1; j < ids.size() && mesh.after == OwnedId{}; ++j) {
      if (!meshes_.at(ids[j]).is_procs()) mesh.after = ids[j];
    }
    context_.environment.tick_by(deadline);
  }
  auto call = std::make_shared<actor::Call>();
  call->id = context_.ids.next<CallId>();
  stops_.push_back({call, std::move(ids), std::move(then)});
  advance();
  return call;
}

void OwnedMeshes::abandon(InboxId owner, const StopRequest& request) {
  for (auto& [id, mesh] : meshes_) {
    if (mesh.owner != owner) continue;
    if (mesh.phase == Phase::running) decide_to_stop(mesh, request);
    hasten(mesh, request);
    if (mesh.phase != Phase::stopping) begin_stop(mesh);
  }
}

void OwnedMeshes::decide_to_stop(Mesh& mesh, const StopRequest& request) {
  mesh.phase = Phase::waiting_its_turn;
  mesh.stop = request;
  if (mesh.is_procs()) context_.tell_agents(mesh.members, control::EndProcs{mesh.members.mesh});
}

void OwnedMeshes::hasten(Mesh& mesh, const StopRequest& request) {
  if (request.timeout >= mesh.stop.timeout) return;
  mesh.stop = request;
  if (mesh.phase == Phase::stopping) {
    begin_stop(mesh);
  } else {
    mesh.deadline = std::min(mesh.deadline, context_.environment.now() + request.timeout);
    context_.environment.tick_by(mesh.deadline);
  }
}

void OwnedMeshes::begin_stop(Mesh& mesh) {
  const Limits& limits = context_.limits;
  Duration after_mail = limits.cleanup_timeout + kStopSlack;
  if (mesh.is_procs()) after_mail = mesh.stop.quietly ? kStopSlack : limits.exit_timeout;
  const Instant deadline = context_.environment.now() + mesh.stop.timeout + after_mail;
  mesh.deadline = mesh.phase == Phase::stopping ? std::min(mesh.deadline, deadline) : deadline;
  mesh.phase = Phase::stopping;
  context_.environment.tick_by(mesh.deadline);
  outbox_.send_queues().flush(mesh.members);
  send_to_the_rest(mesh, stop_message(mesh, mesh.stop));
}

void OwnedMeshes::receive(const ProcId& from, const Message& message) {
  Mesh* mesh = find(meshes_, OwnedId{static_cast<std::uint64_t>(message.header.inbox)});
  const auto position = mesh == nullptr ? std::nullopt : mesh->members.position(from);
  if (!position) return;
  if (message.header.kind == Kind::failed) {
    report(*mesh, *position, decode<Failure>(message.route));
  } else {
    mark_gone(*mesh, *position);
    advance();
  }
}

// A dead proc is reported through the actors that it held, and by itself only to an owner that
// had none there. One that never started shows in `initialized`.
void OwnedMeshes::proc_lost(const ProcId& proc, const Failure& why) {
  if (why.restarting) {
    for (const bool preparers : {true, false}) {
      for (auto& [id, mesh] : meshes_) {
        const auto position = mesh.members.position(proc);
        if (position && preparers == (mesh.spawn_info.name == kPreparerName))
          restore(mesh, *position, why);
      }
    }
    advance();
    return;
  }
  std::set<InboxId> told;
  // NOLINTNEXTLINE(modernize-loop-convert): clang 14 cannot compile views::reverse
  for (auto entry = meshes_.rbegin(); entry != meshes_.rend(); ++entry) {
    Mesh& mesh = entry->second;
    const auto position = mesh.members.position(proc);
    if (!position) continue;
    const bool quiet = mesh.is_procs()
                           ? told.contains(mesh.owner) || why.cause == Cause::never_started
                           : mesh.spawn_info.name == kPreparerName;
    if (!quiet && report(mesh, *position, why)) told.insert(mesh.owner);
    mark_gone(mesh, *position);
  }
  advance();
}

void OwnedMeshes::list_peers(const HostLoss& loss, std::set<ProcId>& found,
                             std::set<ProcId>& for_good) const {
  for (const auto& [id, mesh] : meshes_) {
    const bool ending = mesh.is_procs() && mesh.phase != Phase::running;
    loss.list(mesh.members, found);
    if (ending || !mesh.members.restartable) loss.list(mesh.members, for_good);
  }
}

// Brings a replacement to where its predecessor was.
void OwnedMeshes::restore(Mesh& mesh, Index position, const Failure& why) {
  if (mesh.is_procs()) {
    if (why.cause != Cause::stopped) {
      context_.environment.warn("restarting: " + why.report);
      notify_owner(mesh, position, why);
    }
    if (mesh.phase == Phase::stopping) return send(mesh, position, stop_message(mesh, mesh.stop));
    watch(Members::only(mesh.members.at(position)));
  } else if (mesh.health[position] == Health::alive && mesh.phase != Phase::stopping) {
    send(mesh, position, spawn_message(mesh, mesh.constructor));
  } else {
    mark_gone(mesh, position);
    send(mesh, position, stop_message(mesh, {"it had ended before its proc restarted"}));
  }
}

bool OwnedMeshes::report(Mesh& mesh, Index position, const Failure& why) {
  if (mesh.health[position] != Health::alive || why.cause == Cause::stopped) return false;
  mesh.health[position] = Health::failed;
  // While meshes stop, messages between them are bound to come back.
  if (why.cause == Cause::undeliverable && mesh.phase != Phase::running) return false;
  notify_owner(mesh, position, why);
  return true;
}

void OwnedMeshes::notify_owner(const Mesh& mesh, Index position, const Failure& why) {
  inboxes_.add_notice(
      mesh.owner,
      {mesh.members.at(position).proc,
       {.header = {.kind = Kind::failed,
                   .rank = static_cast<std::uint32_t>(position),
                   .inbox = InboxId{static_cast<std::uint64_t>(owned_id(mesh.members))}},
        .route = encode(why),
        .body = Buffer::copy_of(encode(mesh.spawn_info))}});
}

void OwnedMeshes::mark_gone(Mesh& mesh, Index position) {
  if (std::exchange(mesh.health[position], Health::gone) != Health::gone) --mesh.remaining;
}

void OwnedMeshes::advance() {
  std::erase_if(meshes_, [](const auto& entry) { return entry.second.remaining == 0; });
  for (auto& [id, mesh] : meshes_) {
    if (mesh.phase == Phase::waiting_its_turn && !meshes_.contains(mesh.after)) begin_stop(mesh);
  }
  std::erase_if(stops_, [&](const Stop& stop) {
    if (std::ranges::any_of(stop.meshes, [&](OwnedId id) { return meshes_.contains(id); })) {
      return false;
    }
    stop.call->done = true;
    if (stop.then) stop.then();
    context_.environment.notify(signal_of(stop.call->id));
    return true;
  });
}

void OwnedMeshes::tick(Instant now) {
  for (auto& [id, mesh] : meshes_) {
    if (mesh.deadline > now) {
      context_.environment.tick_by(mesh.deadline);
    } else if (mesh.phase == Phase::waiting_its_turn) {
      begin_stop(mesh);
    } else if (mesh.is_procs()) {
      if (!mesh.stop.quietly) {
        context_.environment.warn(text("killing ", mesh.remaining, " procs of '",
                                       mesh.spawn_info.name,
                                       "' that did not exit in time (see process_exit_timeout)"));
      }
      context_.tell_agents(mesh.members, control::EndProcs{mesh.members.mesh, true});
      mesh.deadline = kNever;
    } else {
      mesh.remaining = 0;  // their procs are frozen
    }
  }
  advance();
}

}  // namespace monarch::supervision
