#include "monarch/host/agent.h"

#include <sys/wait.h>

#include <csignal>

#include "monarch/base/overloaded.h"
#include "monarch/host/reports.h"
#include "monarch/io/process.h"
#include "monarch/wire/codec.h"

namespace monarch::host {
namespace {

Failure cause_of_death(Cause cause, std::string summary) {
  return {.cause = cause, .summary = std::move(summary)};
}

}  // namespace

Agent::Agent(HostId host, io::Fd controller, pid_t controller_pid, std::string scratch)
    : host_(host),
      scratch_(std::move(scratch)),
      controller_(index_of(host) == 0 ? ProcId{host, kControllerMesh, 0} : gateway_of(host)),
      ticker_(loop_, [this] { tick(); }),
      lease_timer_(loop_,
                   [this] {
                     --lease_.beats;
                     keep_lease();
                   }),
      link_broker_(loop_, *this),
      inspector_(
          loop_, host,
          [this](const ProcId& id, const control::Inspect& asked) { link_broker_.send(id, asked); },
          std::bind_front(&Agent::peek, this)),
      output_(
          loop_, [this] { exit_if_done(); },
          [this](const ProcId& id, bool is_error, std::string_view text) {
            inspector_[id].wrote(is_error, text);
          }),
      launcher_(loop_, *this) {
  const ProcId id = *controller_;
  if (index_of(host) == 0) inspector_.open(id, "controller", {}).started(controller_pid);
  link_broker_.connect(id, std::move(controller), {});
  // Its sockets alone would not tell, if it has forked.
  if (io::Fd process = io::watch_process(controller_pid)) {
    controller_watch_.emplace(loop_, std::move(process));
    controller_watch_->when_readable([this, id] {
      if (index_of(host_) != 0)
        return loop_.stop();  // a worker that is not killed outlasts its agents
      hung_up(id);
      output_.disconnect();
    });
  }
}

void Agent::request(const ProcId& from, control::ToAgent request, std::vector<io::Fd> fds) {
  std::visit(
      Overloaded{[&](const control::Hello&) { greet(from, fds); },
                 [&](control::SpawnProcs& spec) { spawn(from, spec); },
                 [&](const control::SignalProcs& wanted) { signal(from, wanted); },
                 [&](const control::Preempt& wanted) { preempt(from, wanted); },
                 [&](const control::Ready& ready) {
                   if (from == controller_) return;
                   proc(from).preemption_state = ready.cleans_up ? PreemptionState::cleaning_up
                                                                 : PreemptionState::unconcerned;
                   answer_preemptions();
                 },
                 [&](const control::Leaving& leaving) {
                   if (from == controller_ || proc(from).cause_of_death) return;
                   proc(from).cause_of_death =
                       cause_of_death(Cause::stopped, "was stopped: " + leaving.reason);
                 },
                 [&](const control::EndProcs& end) {
                   if (Mesh* mesh = find(meshes_, end.mesh))
                     end_procs(*mesh, end.by_force, "by its owner");
                 },
                 [&](const control::Regroup& wanted) {
                   Mesh* mesh = find(meshes_, wanted.mesh);
                   if (mesh == nullptr || mesh->spec.round >= wanted.round ||
                       mesh->restarts.policy().restarts_max == 0)
                     return;
                   mesh->spec.round = wanted.round;
                   if (!mesh->regrouping) regroup(*mesh, {}, wanted.reason);
                 },
                 [&](const control::Lease& lease) {
                   lease_ = lease;
                   keep_lease();
                 },
                 [&](const control::Orphan& orphan) {
                   if (Mesh* mesh = find(meshes_, orphan.mesh)) stop_orphan(*mesh);
                 },
                 [&](const control::Show& show) {
                   output_.forward(show, [this, from, call = show.call] {
                     link_broker_.send(from, control::Done{call});
                   });
                 },
                 [&](const control::EndProc& end) {
                   const Mesh* mesh = find(meshes_, end.proc.mesh);
                   if (mesh == nullptr || !mesh->procs.contains(end.proc.rank)) return;
                   kill(end.proc, cause_of_death(Cause::died, "was ended because " + end.reason));
                 },
                 [&](const control::FlushOutput& flush) { output_.flush(flush); },
                 [&](const control::MergeLines& merge) {
                   if (meshes_.contains(merge.mesh)) output_.merge(merge.mesh, merge.window);
                 },
                 [&](const control::Warn& warning) { output_.warn(warning.line); },
                 [&](const control::Done& done) { inspector_.answered(from, done); },
                 [](const auto& /*the switchboard's*/) {}},
      request);
}

void Agent::greet(const ProcId& from, std::vector<io::Fd>& fds) {
  if (from == controller_) {
    if (!fds.empty()) output_.connect(std::move(fds[0]));
    if (fds.size() > 1) link_broker_.take_guests(std::move(fds[1]));
    if (fds.size() > 2) inspector_[from].reported_in(fds[2]);
    return;
  }
  if (!fds.empty()) inspector_[from].reported_in(fds[0]);
  proc(from).reported_in = true;
  proc(from).report_by = kNever;
  Mesh& mesh = meshes_.at(from.mesh);
  const Instant next = Clock::now() + mesh.spec.limits.next_proc_timeout;
  for (auto& [rank, other] : mesh.procs) {
    if (other.report_by != kNever) other.report_by = std::max(other.report_by, next);
  }
}

void Agent::spawn(const ProcId& from, control::SpawnProcs& spec) {
  const Ranges here = spec.procs.on(Ranges::only(index_of(host_)));
  control::check_proc_count(Extent({"procs"}, {here.count()}));
  if (meshes_.contains(spec.procs.mesh) || spec.commands.empty()) {
    throw Error(Code::protocol, "a request for procs is inconsistent");
  }
  std::vector<std::uint32_t> ranks;
  for (std::uint32_t rank = here.first(); here.contains(rank); ++rank) {
    const ProcId id{host_, spec.procs.mesh, rank};
    if (spec.ended.contains(rank)) {
      link_broker_.announce({{id, spec.why_ended}});
    } else {
      ranks.push_back(rank);
    }
  }
  if (ranks.empty()) return;
  Mesh& mesh = meshes_[spec.procs.mesh];
  mesh.requester = from;
  mesh.restarts = supervision::Restarts(spec.restart);
  mesh.spec = std::move(spec);
  for (const std::uint32_t rank : ranks) prepare(mesh, rank, {});
  if (!controller_) stop_orphans({});
}

void Agent::signal(const ProcId& from, const control::SignalProcs& request) {
  if (const Mesh* mesh = find(meshes_, request.procs.mesh)) {
    for (const auto& [rank, target] : mesh->procs) {
      if (!request.procs.view.slice().position(rank)) continue;
      if (target.pid != 0) {
        if (::kill(target.pid, request.signal) == 0 && request.signal == SIGSTOP) {
          io::await_stopped(target.pid);
        }
      } else if (request.signal == SIGKILL && !target.is_backing_off(Clock::now())) {
        kill({host_, request.procs.mesh, rank},
             cause_of_death(Cause::died, "was killed by SIGKILL while starting"));
      }
    }
  }
  link_broker_.send(from, control::Done{request.call});
}

// Dials reach a proc from now on, and wait in its socket until it runs.
void Agent::prepare(Mesh& mesh, std::uint32_t rank, Duration delay) {
  const ProcId id{host_, mesh.spec.procs.mesh, rank};
  Proc& next = mesh.procs[rank] = {};
  inspector_.open(id, mesh.spec.name, mesh.spec.procs.view.extent());
  link_broker_.subscribe(mesh.requester, id);
  link_broker_.subscribe(mesh.spec.owner, id);
  try {
    io::Packet welcome{
        encode(control::Welcome{kWireVersion, id, mesh.spec.limits, mesh.spec.setup, scratch_}),
        {}};
    welcome.fds.push_back(io::BlackBox::make_memory());
    next.black_box = std::make_unique<io::BlackBox>(welcome.fds[0].duplicate());
    auto [ours, theirs] = io::socket_pair();
    link_broker_.connect(id, std::move(ours), std::move(welcome));
    next.control = std::move(theirs);
    next.launch_at = Clock::now() + delay;
  } catch (const std::exception& error) {
    not_started(id, error.what());
  }
  ticker_.fire_by(next.launch_at);
}

void Agent::launch(Mesh& mesh, std::uint32_t rank) {
  const ProcId id{host_, mesh.spec.procs.mesh, rank};
  Proc& next = mesh.procs.at(rank);
  next.launch_at = kNever;
  next.report_by = Clock::now() + mesh.spec.limits.first_proc_timeout;
  try {
    std::vector<io::Fd> fds(3);
    fds[0] = std::move(next.control);
    std::tie(fds[1], fds[2]) = output_.open(id, mesh.spec.name, mesh.spec.output);
    launcher_.launch(id, mesh.spec.commands[rank % mesh.spec.commands.size()], std::move(fds));
  } catch (const std::exception& error) {
    not_started(id, error.what());
  }
}

void Agent::started(const ProcId& id, pid_t pid) {
  proc(id).pid = pid;
  inspector_[id].started(pid);
  proc(id).oom_kills_before = out_of_memory_kills();
}

void Agent::not_started(const ProcId& id, const std::string& reason) {
  Proc& never = proc(id);
  never.launch_at = never.report_by = kNever;
  unlaunched_.push_back({id, never.cause_of_death.value_or(cause_of_death(
                                 Cause::never_started, "could not start: " + reason))});
  ticker_.fire_by(Clock::now());
}

void Agent::exited(const ProcId& id, int status) {
  const pid_t pid = std::exchange(proc(id).pid, 0);
  link_broker_.read_last(id);
  const Proc& dead = proc(id);
  Failure why = dead.cause_of_death.value_or(cause_of_death(Cause::died, describe_exit(status)));
  why.pid = pid;
  why.signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  why.exit_code = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  if (!dead.cause_of_death) {
    why.summary += dead.reported_in ? describe_activity(*dead.black_box) : " while starting";
    if (!dead.reported_in && why.signal == 0) why.cause = Cause::never_started;
    const std::uint64_t explained = std::max(dead.oom_kills_before, oom_kills_explained_);
    if (why.signal == SIGKILL && out_of_memory_kills() > explained) {
      oom_kills_explained_ = explained + 1;
      why.summary += ": out of memory, going by the kernel's count of such kills";
    }
  }
  ended(id, std::move(why));
}

std::string Agent::name_of(const Mesh& mesh, std::uint32_t rank, pid_t pid) {
  const Extent& extent = mesh.spec.procs.view.extent();
  return text("proc ", mesh.spec.name,
              extent.labels().empty() ? "" : Point(rank, extent).to_string(), " (", io::host_name(),
              pid == 0 ? "" : text(", pid ", pid), ")");
}

void Agent::ended(const ProcId& id, Failure why) {
  Mesh& mesh = meshes_.at(id.mesh);
  const Proc dead = std::move(mesh.procs.extract(id.rank).mapped());
  why.host = io::host_name();
  why.last_output = output_.close(id);
  why.report = text(name_of(mesh, id.rank, why.pid), " ", why.summary);
  if (why.cause != Cause::stopped && dead.black_box) {
    why.report += describe_stack_and_output(*dead.black_box, why.last_output);
  }

  std::optional<Duration> delay;
  if (!mesh.regrouping && why.cause == Cause::died) {
    delay = mesh.restarts.grant(id.rank, Clock::now());
    if (!delay && mesh.restarts.policy().restarts_max != 0) {
      why.report +=
          text("\n  It has used up its ", mesh.restarts.policy().restarts_max, " restarts.");
    }
  }
  why.restarting = delay || mesh.regrouping;
  if (!why.restarting || !mesh.spec.restart.together) {
    announce(mesh, {{id, std::move(why)}}, delay.value_or(Duration(0)));
    return;
  }
  if (delay) {
    ++mesh.spec.round;
    regroup(mesh, *delay, text("rank ", id.rank, ", which ", why.summary));
  }
  mesh.regrouping->push_back({id, std::move(why)});
  if (mesh.procs.empty()) announce(mesh, *std::exchange(mesh.regrouping, {}), mesh.regroup_delay);
}

void Agent::regroup(Mesh& mesh, Duration delay, const std::string& cause) {
  mesh.regrouping.emplace();
  mesh.regroup_delay = delay;
  for (const auto& [rank, other] : mesh.procs) {
    kill({host_, mesh.spec.procs.mesh, rank},
         cause_of_death(Cause::stopped, "was ended, to restart with " + cause));
  }
}

void Agent::announce(Mesh& mesh, std::vector<control::ProcLoss> losses, Duration delay) {
  // A stop can come while the ranks regroup.
  for (auto& [id, why] : losses) why.restarting &= mesh.restarts.policy().restarts_max != 0;
  for (auto& [id, why] : losses) why.round = mesh.spec.round;
  link_broker_.announce(losses);
  for (const auto& [id, why] : losses) {
    inspector_.ended(id, why);
    if (why.restarting) prepare(mesh, id.rank, delay);
  }
  if (mesh.procs.empty()) {
    output_.merge(mesh.spec.procs.mesh, {});
    meshes_.erase(MeshId(mesh.spec.procs.mesh));
  }
  for (const auto& [id, why] : losses) stop_orphans(id);
  answer_preemptions();
  exit_if_done();
}

void Agent::end_procs(Mesh& mesh, bool by_force, const std::string& reason) {
  mesh.restarts.forbid();
  for (const auto& [rank, proc] : mesh.procs) {
    if (!by_force && !proc.is_backing_off(Clock::now())) continue;
    kill({host_, mesh.spec.procs.mesh, rank},
         cause_of_death(Cause::stopped, "was stopped: " + reason));
  }
}

void Agent::kill(const ProcId& id, const Failure& cause_of_death) {
  Proc& doomed = proc(id);
  if (!doomed.cause_of_death) doomed.cause_of_death = cause_of_death;
  if (doomed.launch_at == kNever) {
    launcher_.kill(id);
  } else {
    not_started(id, "");
  }
}

void Agent::hung_up(const ProcId& proc) {
  if (proc != controller_) return;
  controller_.reset();
  link_broker_.announce({{proc, {.report = "the controller has ended"}}});
  stop_orphans({});
  exit_if_done();
}

// Stops the meshes of one owner, or with none, all.
void Agent::stop_orphans(const std::optional<ProcId>& owner) {
  for (auto& [id, mesh] : meshes_) {
    if (!owner || mesh.spec.owner == owner) stop_orphan(mesh);
  }
}

void Agent::stop_orphan(Mesh& mesh) {
  if (mesh.kill_at != kNever) return;
  end_procs(mesh, false, "its owner ended");
  const Instant now = Clock::now();
  mesh.kill_at = now + kOrphanGrace;
  for (const auto& [rank, proc] : mesh.procs) {
    const bool saves =
        proc.preemption_state != PreemptionState::unconcerned && mesh.grace_ends != kNever;
    const Duration timeout = kOrphanGrace / 2 + (saves ? mesh.grace_ends - now : Duration(0));
    link_broker_.send({host_, mesh.spec.procs.mesh, rank},
                      control::Stop{"its owner ended", timeout});
    if (saves) mesh.kill_at = std::max(mesh.kill_at, mesh.grace_ends);
  }
  ticker_.fire_by(mesh.kill_at);
}

void Agent::tick() {
  const Instant now = Clock::now();
  for (auto& [id, mesh] : meshes_) {
    if (mesh.grace_ends <= now) end_grace(mesh);
    ticker_.fire_by(mesh.grace_ends);
    if (mesh.kill_at <= now) {
      end_procs(mesh, true, "its owner ended");
      mesh.kill_at = now + kOrphanGrace;
    }
    ticker_.fire_by(mesh.kill_at);
    for (auto& [rank, proc] : mesh.procs) {
      if (proc.launch_at <= now) launch(mesh, rank);
      if (proc.report_by <= now) {
        proc.report_by = kNever;
        kill({host_, id, rank},
             cause_of_death(
                 Cause::never_started,
                 "did not report in (see host_spawn_ready_timeout and mesh_proc_spawn_max_idle)"));
      }
      ticker_.fire_by(std::min(proc.launch_at, proc.report_by));
    }
  }
  for (; !unlaunched_.empty(); unlaunched_.pop_front()) {
    ended(unlaunched_.front().proc, unlaunched_.front().failure);
  }
}

// It counts its own wake-ups, so a pause of the whole machine uses up one beat at most.
void Agent::keep_lease() {
  if (!controller_) return;
  if (lease_.beats == 0) {
    loop_.stop();
  } else {
    lease_timer_.fire_by(Clock::now() + lease_.interval);
  }
}

std::vector<std::string> Agent::peek(const ProcId& id) const {
  const Mesh* mesh = find(meshes_, id.mesh);
  const Proc* living = mesh != nullptr ? find(mesh->procs, id.rank) : nullptr;
  if (living == nullptr || !living->black_box) return {};
  return living->black_box->running();
}

void Agent::exit_if_done() {
  if (!controller_ && meshes_.empty() && output_.flushed()) loop_.stop();
}

}  // namespace monarch::host
