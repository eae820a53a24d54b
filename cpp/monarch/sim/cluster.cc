#include "monarch/sim/cluster.h"

namespace monarch::sim {
namespace {

using namespace std::chrono_literals;

constexpr HostId kHost{1};
constexpr Duration kLinkDelayMax = 20ms;
constexpr Duration kStartDelayMax = 200ms;
constexpr Duration kOrphanGrace = 2s;

}  // namespace

Proc::Proc(Cluster& cluster, const ProcId& id)
    : id(id),
      incarnation(++cluster.incarnations_),
      node(*this, id, IdSource(cluster.random_()), cluster.limits_),
      cluster_(cluster) {}

Instant Proc::now() { return cluster_.now_; }

void Proc::later(Duration delay, std::function<void()> action) {
  cluster_.after(delay, [self = shared_from_this(), action = std::move(action)] {
    if (!self->alive) return;
    self->due_.push_back(action);
    self->run_due();
  });
}

void Proc::run_due() {
  while (alive && !due_.empty() && now() >= frozen_until_) {
    const auto action = std::move(due_.front());
    due_.pop_front();
    action();
  }
}

void Proc::arrive_from(const ProcId& from, std::function<void()> action) {
  Instant& last = last_arrival_[from];
  last = std::max(last, now() + (from == id ? 0s : cluster_.random_delay(kLinkDelayMax)));
  later(last - now(), std::move(action));
}

void Proc::transmit(const ProcId& to, Message message) {
  if (!links_.contains(to)) {
    const auto* current = unheard_losses_.contains(to) ? nullptr : find(cluster_.procs_, to);
    links_[to] = current != nullptr ? *current : nullptr;
    const Failure* why = find(cluster_.ended_, to);
    if (why != nullptr && !unheard_losses_.contains(to)) hear_of_loss(to, *why);
  }
  const auto receiver = links_[to].lock();
  if (!receiver || !receiver->alive) return;
  receiver->peers_[incarnation] = weak_from_this();
  peers_[receiver->incarnation] = receiver;
  const Instant sent = now();
  receiver->arrive_from(id, [sender = shared_from_this(), to = receiver.get(), sent, message] {
    if (sent > sender->cut_at_) return;
    to->links_.try_emplace(sender->id, sender);
    Cluster& cluster = to->cluster_;
    cluster.digest_ = (cluster.digest_ * 1099511628211U) ^ to->incarnation ^
                      static_cast<std::uint64_t>(to->now().time_since_epoch().count());
    cluster.program_.arriving(*to, sender->id, message);
    to->node.receive(sender->id, message);
  });
}

void Proc::hear_of_loss(const ProcId& proc, const Failure& why) {
  unheard_losses_.insert(proc);
  arrive_from(proc, [this, proc] { node.proc_dying(proc); });
  arrive_from(proc, [this, proc, why] {
    unheard_losses_.extract(proc);
    links_.erase(proc);
    node.proc_lost(proc, why);
  });
}

void Proc::notify(Signal signal) {
  later(cluster_.random_delay(1ms), [this, signal] { cluster_.program_.signalled(*this, signal); });
}

void Proc::tick_by(Instant when) {
  if (when >= tick_at_) return;
  tick_at_ = when;
  later(std::max<Duration>(when - now(), 0s), [this, when] {
    if (tick_at_ != when) return;
    tick_at_ = kNever;
    node.tick();
  });
}

void Proc::end_procs(HostId /*host*/, MeshId mesh, bool by_force) {
  cluster_.after(cluster_.random_delay(kLinkDelayMax),
                 [&cluster = cluster_, mesh, by_force] { cluster.end_mesh(mesh, by_force); });
}

Cluster::Cluster(std::uint64_t seed, const Limits& limits, Program& program)
    : random_(seed), limits_(limits), program_(program) {}

Proc& Cluster::start_controller() {
  const ProcId id{kHost, control::kControllerMesh, 0};
  start(id, 0s);
  return *procs_.at(id);
}

Members Cluster::spawn_procs(Proc& owner, InboxId actor, Index count,
                             const control::Restart& restart) {
  const Members procs{kHost, owner.node.around.ids.next<MeshId>(), Shape(Extent({"n"}, {count})),
                      kRootInbox, restart.restarts_max != 0};
  meshes_[procs.mesh] = {owner.id, Restarts(restart)};
  for (Index i = 0; i < count; ++i) start(procs.at(i).proc, random_delay(kStartDelayMax));
  owner.node.owned.adopt_procs(actor, "procs", procs);
  return procs;
}

void Cluster::start(const ProcId& id, Duration delay) {
  Proc& proc = *(procs_[id] = std::make_shared<Proc>(*this, id));
  freeze(proc, delay);
  program_.started(proc);
}

void Cluster::freeze(Proc& proc, Duration duration) {
  proc.frozen_until_ = std::max(proc.frozen_until_, now_ + duration);
  proc.later(duration, [] {});
}

void Cluster::end(Proc& proc, Cause cause) {
  if (!proc.alive) return;
  const ProcId id = proc.id;
  Restarts& restarts = meshes_.at(id.mesh).restarts;
  const auto delay = cause == Cause::died ? restarts.grant(id.rank, now_) : std::nullopt;
  std::vector<std::shared_ptr<Proc>> ending{procs_.at(id)};
  for (const auto& [other, member] : procs_) {
    if (delay && restarts.policy().together && other.mesh == id.mesh && other != id) {
      ending.push_back(member);
    }
  }
  for (const auto& dead : ending) {
    dead->alive = false;
    dead->due_.clear();
    procs_.erase(dead->id);
  }
  // What it had not yet written to its rings is lost.
  if (cause == Cause::died) proc.cut_at_ = now_ - random_delay(kLinkDelayMax);
  for (const auto& dead : ending) {
    announce(*dead, {.cause = dead->id == id ? cause : Cause::stopped,
                     .report = "ended",
                     .restarting = delay.has_value()});
  }
  for (const auto& dead : ending) {
    if (delay) start(dead->id, *delay + random_delay(kStartDelayMax));
  }
}

void Cluster::announce(Proc& dead, const Failure& why) {
  if (!why.restarting) ended_[dead.id] = why;
  program_.ended(dead, why);
  for (const auto& [incarnation, weak] : dead.peers_) {
    const auto peer = weak.lock();
    if (peer && peer->alive) peer->hear_of_loss(dead.id, why);
  }
  for (auto& [id, mesh] : meshes_) {
    if (mesh.owner != dead.id) continue;
    mesh.restarts.forbid();
    for (const auto& [member, proc] : procs_) {
      if (member.mesh != id) continue;
      proc->later(random_delay(kLinkDelayMax), [orphan = proc.get()] {
        orphan->node.stop_proc({"its owner ended", kOrphanGrace / 2, true});
      });
    }
    after(kOrphanGrace, [this, id = id] { end_mesh(id, true); });
  }
}

void Cluster::end_mesh(MeshId mesh, bool by_force) {
  meshes_.at(mesh).restarts.forbid();
  for (const auto& proc : living()) {
    if (by_force && proc->id.mesh == mesh) end(*proc, Cause::stopped);
  }
}

void Cluster::after(Duration delay, std::function<void()> action) {
  events_.emplace(now_ + delay, std::move(action));
}

bool Cluster::run_until_quiet(Duration limit) {
  for (const Instant end = now_ + limit; !events_.empty() && events_.begin()->first <= end;) {
    const auto event = events_.extract(events_.begin());
    now_ = event.key();
    event.mapped()();
  }
  return events_.empty();
}

Duration Cluster::random_delay(Duration longest) {
  return Duration(random(static_cast<std::uint64_t>(longest.count()) + 1) >> random(8));
}

std::vector<std::shared_ptr<Proc>> Cluster::living() const {
  std::vector<std::shared_ptr<Proc>> all;
  all.reserve(procs_.size());
  for (const auto& [id, proc] : procs_) all.push_back(proc);
  return all;
}

}  // namespace monarch::sim
