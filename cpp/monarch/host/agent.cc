#include "monarch/host/agent.h"

#include "monarch/host/reports.h"
#include "monarch/io/process.h"
#include "monarch/wire/codec.h"

namespace monarch {

Agent::Agent(HostId host, Fd controller, pid_t controller_pid)
    : host_(host),
      controller_{host, control::kControllerMesh, 0},
      ticker_(loop_, [this] { tick(); }),
      guests_(loop_, listen_local(control::socket_name(host))),
      launcher_(loop_, *this) {
  procs_[controller_] = {.peer = add_peer(std::move(controller), controller_)};
  // Its socket alone would not tell, if it has forked.
  if (Fd process = watch_process(controller_pid)) {
    controller_watch_.emplace(loop_, std::move(process));
    controller_watch_->when_readable([this] { controller_ended(); });
  }
  accept_guests();
}

Agent::PeerId Agent::add_peer(Fd socket, std::optional<ProcId> proc) {
  const PeerId id = ++last_peer_;
  auto connection =
      std::make_unique<Connection>(loop_, std::move(socket), [this, id] { read_peer(id); });
  peers_[id] = {.connection = std::move(connection), .proc = proc};
  return id;
}

void Agent::accept_guests() {
  if (Fd guest = accept_local(guests_.fd())) add_peer(std::move(guest), {});
  guests_.when_readable([this] { accept_guests(); });
}

void Agent::read_peer(PeerId id) {
  Peer& peer = peers_.at(id);
  while (auto packet = peer.connection->receive()) {
    try {
      handle(id, decode<control::ToAgent>(packet->bytes), std::move(packet->fds));
    } catch (const Error& error) {
      std::fprintf(stderr, "monarch: the host agent dropped a connection: %s\n", error.what());
      peer.connection->close();
    }
  }
  if (!peer.connection->closed()) return;
  if (peer.proc == controller_) {
    controller_ended();
  } else if (!peer.proc) {
    peers_.erase(id);
  }
}

void Agent::handle(PeerId from, control::ToAgent request, std::vector<Fd> fds) {
  Peer& peer = peers_.at(from);
  if (const auto* hello = std::get_if<control::Hello>(&request)) {
    greet(peer, hello->version);
  } else if (!peer.greeted) {
    throw Error(Code::protocol, "it did not say which version it speaks");
  } else if (const auto* dialled = std::get_if<control::Dial>(&request)) {
    dial(from, *dialled, std::move(fds));
  } else if (const auto* procs = std::get_if<control::SpawnProcs>(&request)) {
    if (peer.proc != procs->owner) throw Error(Code::protocol, "a guest asked for procs");
    spawn(*procs);
  } else if (const auto* kill = std::get_if<control::KillProcs>(&request)) {
    kill_mesh(kill->mesh, {.report = "was stopped by force"}, false);
  } else if (peer.proc) {
    procs_.at(*peer.proc).verdict = {
        .report = "was stopped: " + std::get<control::Leaving>(request).reason};
  }
}

void Agent::greet(Peer& peer, std::uint32_t version) {
  if (version != kWireVersion) {
    throw Error(Code::protocol, "it speaks version ", version, " and the agent ", kWireVersion);
  }
  peer.greeted = true;
  if (!peer.proc || peer.proc == controller_) return;
  procs_.at(*peer.proc).reported_in = true;
  Mesh& mesh = meshes_.at(peer.proc->mesh);
  mesh.start_deadline = Clock::now() + mesh.next_proc_timeout;
  ticker_.fire_by(mesh.start_deadline);
}

void Agent::spawn(const control::SpawnProcs& request) {
  control::check_proc_count(request.extent);
  const auto count = static_cast<std::uint32_t>(request.extent.count());
  if (meshes_.contains(request.mesh) ||
      (request.commands.size() != 1 && request.commands.size() != count)) {
    throw Error(Code::protocol, "a request for procs is inconsistent");
  }
  const Instant deadline = Clock::now() + request.limits.first_proc_timeout;
  meshes_[request.mesh] = {request.owner, count, request.limits.next_proc_timeout, deadline};
  ticker_.fire_by(deadline);
  for (std::uint32_t rank = 0; rank < count; ++rank) {
    const ProcId id{host_, request.mesh, rank};
    Proc& proc = procs_[id];
    proc.name = request.name;
    if (!request.extent.labels().empty()) proc.name += Point(rank, request.extent).to_string();
    try {
      auto [ours, theirs] = socket_pair();
      proc.peer = add_peer(std::move(ours), id);
      peers_.at(proc.peer).connection->send(
          {encode(control::Welcome{kWireVersion, id, request.limits, request.setup}), {}});
      launcher_.launch(id, request.commands[rank % request.commands.size()], std::move(theirs));
    } catch (const Error& error) {
      not_started(id, error.what());
    }
  }
  for (EarlyDial& early : std::exchange(early_dials_, {})) {
    if (early.dial.to.mesh == request.mesh) {
      dial(early.peer, early.dial, std::move(early.link));
    } else {
      early_dials_.push_back(std::move(early));
    }
  }
}

void Agent::dial(PeerId from, const control::Dial& dial, std::vector<Fd> link) {
  if (const Proc* target = find(procs_, dial.to)) {
    if (Peer* peer = find(peers_, from)) peer->dialled.insert(dial.to);
    send(target->peer, dial, std::move(link));
  } else if (const Failure* why = ended_.find(dial.to)) {
    send(from, control::Lost{dial.to, *why});
  } else {
    early_dials_.push_back({from, dial, std::move(link), Clock::now() + kUnknownMeshTimeout});
    ticker_.fire_by(early_dials_.back().deadline);
  }
}

void Agent::kill_mesh(MeshId mesh, const Failure& verdict, bool only_silent) {
  for (auto entry = procs_.lower_bound({host_, mesh, 0});
       entry != procs_.end() && entry->first.mesh == mesh; ++entry) {
    auto& [id, proc] = *entry;
    if (only_silent && proc.reported_in) continue;
    if (!proc.verdict) proc.verdict = verdict;
    launcher_.kill(id);
  }
}

void Agent::send(PeerId to, const control::FromAgent& news, std::vector<Fd> fds) {
  if (Peer* peer = find(peers_, to)) peer->connection->send({encode(news), std::move(fds)});
}

void Agent::started(const ProcId& proc, pid_t pid) { procs_.at(proc).pid = pid; }

void Agent::not_started(const ProcId& proc, const std::string& reason) {
  Failure why = procs_.at(proc).verdict.value_or(
      Failure{.cause = Cause::never_started, .report = "could not start: " + reason});
  why.report = text("proc ", procs_.at(proc).name, " on ", host_name(), " ", why.report);
  end(proc, why);
}

void Agent::exited(const ProcId& proc, int status) {
  const Proc& dead = procs_.at(proc);
  read_peer(dead.peer);  // its last dials and words come before the news of its death
  Failure why = dead.verdict.value_or(
      dead.reported_in ? Failure{.cause = Cause::died, .report = describe_exit(status)}
                       : Failure{.cause = Cause::never_started,
                                 .report = describe_exit(status) + " while starting"});
  why.report = text("proc ", dead.name, " (", host_name(), ", pid ", dead.pid, ") ", why.report);
  why.pid = dead.pid;
  why.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  why.exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  end(proc, why);
}

void Agent::controller_ended() {
  if (procs_.contains(controller_)) end(controller_, {.report = "the controller has ended"});
}

void Agent::end(const ProcId& id, const Failure& why) {
  peers_.erase(procs_.at(id).peer);
  procs_.erase(id);
  ended_.remember(id, why);
  for (auto& [peer_id, peer] : peers_) {
    if (peer.dialled.erase(id) != 0) send(peer_id, control::Lost{id, why});
  }
  if (id != controller_ && --meshes_.at(id.mesh).procs == 0) meshes_.erase(id.mesh);

  for (const auto& [other, proc] : procs_) {
    Mesh* mesh = find(meshes_, other.mesh);
    if (mesh == nullptr || (mesh->owner != id && id != controller_)) continue;
    send(proc.peer, control::Stop{"its owner ended"});
    mesh->kill_deadline = std::min(mesh->kill_deadline, Clock::now() + kOrphanGrace);
    ticker_.fire_by(mesh->kill_deadline);
  }
  if (procs_.empty()) loop_.stop();
}

void Agent::tick() {
  const Instant now = Clock::now();
  const auto has_passed = [&](Instant& deadline) {
    if (deadline > now) ticker_.fire_by(deadline);
    return deadline <= now && (deadline = kNever, true);
  };
  for (auto& [id, mesh] : meshes_) {
    if (has_passed(mesh.start_deadline)) {
      kill_mesh(id,
                {.cause = Cause::never_started,
                 .report = "did not report in after starting (see host_spawn_ready_timeout and "
                           "mesh_proc_spawn_max_idle)"},
                true);
    }
    if (has_passed(mesh.kill_deadline)) {
      kill_mesh(id, {.report = "was stopped: its owner ended"}, false);
    }
  }
  early_dials_.remove_if([&](EarlyDial& early) {
    if (!has_passed(early.deadline)) return false;
    send(early.peer, control::Lost{early.dial.to, {.report = "the proc mesh does not exist"}});
    return true;
  });
}

}  // namespace monarch
