#include "monarch/sim/workload.h"

#include "monarch/sim/fleet.h"
#include "monarch/wire/codec.h"

namespace monarch::sim {
namespace {

using namespace std::chrono_literals;

constexpr int kTurns = 150;
constexpr std::size_t kProcsMax = 12;  // with workers, three times as many
constexpr std::uint64_t kPaddingMax = 1500;
constexpr Limits kLimits{.mailbox_bytes = 2000, .send_queue_bytes = 20000};

struct Note {
  std::uint64_t sender = 0;  // an incarnation
  std::uint64_t number = 0;
  std::string padding;

  MONARCH_FIELDS(sender, number, padding)
};

class Workload final : Cluster::Program {
 public:
  Workload(std::uint64_t seed, const Conditions& conditions)
      : cluster_(seed, kLimits, *this),
        with_faults_(conditions.faults),
        with_workers_(conditions.workers) {}

  Outcome run() {
    Proc& controller = cluster_.start_controller();
    if (with_workers_) fleet_.emplace(cluster_, with_faults_);
    spawn_actors(controller, kRootInbox, spawn_procs(controller, kRootInbox));
    Duration at{};
    for (int i = 0; i < kTurns; ++i) time_.after(at += time_.jitter(50ms), [&] { turn(); });
    expect(come_to_rest(), "the cluster never came to rest");
    check_at_rest();
    controller.node.stop_proc(controller.node.stop_request("the end"));
    expect(come_to_rest(), "the cluster never came to rest after the stop");
    expect(controller_stopped_, "the controller's stop never completed");
    expect(cluster_.living().size() == 1, "a proc outlived the controller");
    if (fleet_) fleet_->check_and_end(outcome_);
    outcome_.digest = cluster_.digest();
    return outcome_;
  }

 private:
  struct Actor {
    std::map<std::uint64_t, std::uint64_t> last_numbers;
    std::map<ProcId, std::uint64_t> unread_bytes;
    std::shared_ptr<actor::Call> stopping_owned;
    bool busy = false;
  };
  struct State {
    std::map<InboxId, Actor> actors;
    std::vector<std::shared_ptr<actor::Call>> calls;
    std::uint64_t sent = 0;
  };
  struct Mesh {
    Members members;
    std::uint64_t owner_proc = 0;
    InboxId owner{};
    bool stopped = false;
  };

  void expect(bool holds, const char* otherwise) {
    if (!holds) outcome_.violations.emplace_back(otherwise);
  }
  bool one_in(std::uint64_t count) { return time_.random(count) == 0; }
  template <class Items>
  auto& any_of(Items& items) {
    return *std::next(items.begin(), static_cast<std::ptrdiff_t>(time_.random(items.size())));
  }
  State& state(const Proc& proc) { return states_.at(proc.incarnation); }

  bool come_to_rest() { return fleet_ ? fleet_->come_to_rest() : time_.run_until_quiet(1h, 0s); }
  bool has_lost(HostId host) const { return fleet_ && fleet_->has_lost(host); }

  Members some_hosts(const Proc& proc) {
    if (fleet_ && !one_in(6)) return fleet_->some_hosts();
    return Members::gateways(proc.id.host, {{}, {index_of(proc.id.host), {}, {}}});
  }

  Members spawn_procs(Proc& proc, InboxId owner) {
    const control::Restart restart{with_faults_ && one_in(2) ? 2U : 0U, 1min, time_.jitter(100ms),
                                   one_in(3)};
    const Members hosts = some_hosts(proc);
    const auto each = static_cast<Index>(1 + time_.random(hosts.count() > 1 ? 2 : 4));
    const Extent extent({"n"}, {hosts.count() * each});
    proc_meshes_.push_back({proc.node.spawn_procs(owner, hosts, extent, {.restart = restart}),
                            proc.incarnation, owner});
    return proc_meshes_.back().members;
  }

  void spawn_actors(Proc& proc, InboxId owner, Members procs) {
    procs.inbox = proc.node.owned.spawn_actors(owner, "actors", "Actor", procs, {});
    actor_meshes_.push_back({procs, proc.incarnation, owner});
  }

  Members some_of(const Members& all) {
    const auto begin = static_cast<Index>(time_.random(all.count()));
    return one_in(2) ? all
                     : all.with_view(all.view.select("n", begin, all.count(), one_in(2) ? 1 : 2));
  }

  // Some actor does something.
  void turn() {
    if (with_workers_ && one_in(15)) return fleet_->disturb();
    const auto living = cluster_.living();
    Proc& proc = *(one_in(3) ? living.front() : any_of(living));
    const bool is_controller = &proc == living.front().get();
    if (with_faults_ && !is_controller && one_in(10)) {
      if (one_in(3)) {
        proc.freeze(time_.jitter(20s));
      } else {
        proc.host.end(proc, Cause::died);
      }
      return;
    }
    proc.later({}, [this, &proc, is_controller,
                    crowded = living.size() >= kProcsMax * (with_workers_ ? 3 : 1)] {
      const auto& [id, actor] = any_of(state(proc).actors);
      if (actor.stopping_owned || (id == kRootInbox && !is_controller)) return;
      if (one_in(12) && !crowded) {
        spawn_actors(proc, id, spawn_procs(proc, id));
      } else if (one_in(12)) {
        spawn_actors(proc, id, some_of(any_of(proc_meshes_).members));
      } else if (with_faults_ && one_in(6)) {
        stop_or_cancel(proc);
      } else {
        for (auto left = 1 + time_.random(8); left > 0; --left) send(proc, id);
      }
    });
  }

  void stop_or_cancel(Proc& proc) {
    auto& calls = state(proc).calls;
    Mesh& mesh = any_of(one_in(3) ? proc_meshes_ : actor_meshes_);
    if (mesh.owner_proc == proc.incarnation) {
      calls.push_back(proc.node.owned.stop({supervision::owned_id(mesh.members)},
                                           proc.node.stop_request("stop")));
      mesh.stopped = true;
    } else if (!calls.empty()) {
      proc.node.outbox.cancel(calls.back()->id);
    }
  }

  void send(Proc& proc, InboxId sender) {
    actor::Outbox& outbox = proc.node.outbox;
    const auto members = std::make_shared<Members>(some_of(any_of(actor_meshes_).members));
    const actor::Recipients recipients =
        one_in(5) ? outbox.pick(members) : actor::Recipients::all(members);
    const Note note{
        proc.incarnation, ++state(proc).sent,
        std::string(time_.random(kPaddingMax * (with_workers_ && one_in(30) ? 100 : 1)), ' ')};
    const Message message{.header = {.flags = kReturnable, .sender = sender},
                          .body = Buffer::copy_of(encode(note))};
    if (!outbox.has_room(recipients, message)) return;
    const std::uint64_t queued = outbox.send_queues().queued_bytes();
    if (one_in(2)) {
      state(proc).calls.push_back(outbox.call(recipients, message));
    } else {
      outbox.post(recipients, message);
      for (Index i = recipients.begin; i < recipients.end; ++i) {
        posted_.emplace_back(members->at(i), note.sender, note.number);
      }
    }
    outcome_.held_back += outbox.send_queues().queued_bytes() > queued ? 1 : 0;
    sent_ += recipients.count();
  }

  void started(Proc& proc) override { states_[proc.incarnation].actors[kRootInbox] = {}; }

  void arriving(Proc& proc, const ProcId& from, const Message& message) override {
    Actor* actor = find(state(proc).actors, message.header.inbox);
    if (with_faults_ || with_workers_ || message.header.kind != Kind::request || actor == nullptr)
      return;
    expect(actor->unread_bytes[from] < kLimits.mailbox_bytes, "a mailbox went past its bound");
    actor->unread_bytes[from] += actor::SendQueues::cost(message);
  }

  void ended(Proc& proc, const Failure& why) override {
    interrupted_.insert(proc.id);
    outcome_.restarts += why.restarting ? 1 : 0;
    if (!why.restarting && why.cause == Cause::died) dead_.insert(proc.id);
  }

  void signalled(Proc& proc, Signal /*signal*/) override {
    std::vector<InboxId> ids;
    for (const auto& [id, actor] : state(proc).actors) ids.push_back(id);
    for (const InboxId id : ids) read_mail(proc, id);
  }

  void read_mail(Proc& proc, InboxId id) {
    for (Actor* actor = nullptr;
         proc.alive && (actor = find(state(proc).actors, id)) != nullptr && !actor->busy;) {
      if (actor->stopping_owned) {
        if (!actor->stopping_owned->done) return;
        state(proc).actors.erase(id);
        return proc.node.finish_actor(id);
      }
      const auto mail = proc.node.inboxes.take(id);
      if (!mail) return;
      const Header& header = mail->message.header;
      if (header.kind == Kind::request) handle(proc, id, *mail);
      if (header.kind == Kind::failed) supervise(proc, id, mail->message);
      if (header.kind == Kind::spawn) {
        state(proc).actors[header.inbox] = {};
        read_mail(proc, header.inbox);
      }
      if (header.kind != Kind::stop) continue;
      if (id != kRootInbox) {
        actor->stopping_owned = proc.node.actors.stop_owned(id);
      } else if (proc.id.mesh == kControllerMesh) {
        controller_stopped_ = true;
      } else {
        proc.host.end(proc, Cause::stopped);
      }
    }
  }

  void handle(Proc& proc, InboxId id, const actor::Delivery& mail) {
    Actor& actor = state(proc).actors.at(id);
    const auto note = decode<Note>(mail.message.body.view());
    expect(std::exchange(actor.last_numbers[note.sender], note.number) < note.number,
           "a message was handled out of order");
    expect(handled_.emplace(Address{proc.id, id}, note.sender, note.number).second,
           "a message was handled twice");
    auto& unread = actor.unread_bytes[mail.from];
    unread -= std::min(unread, actor::SendQueues::cost(mail.message));
    ++outcome_.handled;
    actor.busy = true;
    const Port port{mail.from, mail.message.header.call, {}, mail.message.header.rank};
    proc.later(time_.jitter(with_faults_ && one_in(200) ? 60s : 30ms), [this, &proc, id, port] {
      state(proc).actors.at(id).busy = false;
      if (with_faults_ && one_in(60)) {
        fail(proc, id);
      } else if (port.call != kNoCall) {
        proc.node.outbox.reply(id, port, Status::value, {});
      }
      read_mail(proc, id);
    });
  }

  void fail(Proc& proc, InboxId id) {
    proc.node.actors.fail(id, {.cause = Cause::error, .report = "failed"});
    failed_.insert({proc.id, id});
  }

  void supervise(Proc& proc, InboxId id, const Message& notice) {
    if (decode<Failure>(notice.route).restarting) return;
    ++outcome_.failures_reported;
    expect(reported_.emplace(notice.header.inbox, notice.header.rank).second,
           "a failure was reported twice");
    if (id != kRootInbox && one_in(2)) fail(proc, id);
  }

  void check_at_rest() {
    std::map<ProcId, std::uint64_t> living;
    std::set<std::pair<std::uint64_t, InboxId>> owners;
    for (const auto& proc : cluster_.living()) {
      living[proc->id] = proc->incarnation;
      for (const auto& [id, actor] : state(*proc).actors) owners.emplace(proc->incarnation, id);
      for (const auto& call : state(*proc).calls) {
        expect(call->done, "a call or a stop never ended");
        outcome_.failed_calls += call->failure ? 1 : 0;
      }
      expect(proc->node.outbox.send_queues().queued_bytes() == 0, "a send queue never emptied");
    }
    expect(with_faults_ || (outcome_.handled == sent_ && outcome_.failed_calls == 0),
           "a message was lost although nothing failed");
    std::set<std::uint64_t> senders;
    for (const auto& [id, incarnation] : living) senders.insert(incarnation);
    for (const auto& post : posted_) {
      const auto& [to, sender, number] = post;
      const std::uint64_t* receiver = find(living, to.proc);
      if (receiver == nullptr || !owners.contains({*receiver, to.inbox}) ||
          !senders.contains(sender) || interrupted_.contains(to.proc) || has_lost(to.proc.host))
        continue;
      expect(handled_.contains(post), "a message between survivors was lost");
    }

    for (const auto* meshes : {&proc_meshes_, &actor_meshes_}) {
      for (const Mesh& mesh : *meshes) {
        for (Index rank = 0; rank < mesh.members.count(); ++rank) {
          const Address member = mesh.members.at(rank);
          const std::uint64_t* incarnation = find(living, member.proc);
          const bool exists =
              incarnation != nullptr && owners.contains({*incarnation, member.inbox});
          const bool has_owner = owners.contains({mesh.owner_proc, mesh.owner});
          expect(has_owner || !exists, "a proc or an actor outlived its owner");
          if (has_owner && meshes == &actor_meshes_) check_fate(mesh, rank, exists);
        }
      }
    }
  }

  // For the controller's own actors, which nothing stops behind its back.
  void check_fate(const Mesh& mesh, Index rank, bool exists) {
    const Address member = mesh.members.at(rank);
    const bool on_own_procs = std::ranges::any_of(proc_meshes_, [&](const Mesh& procs) {
      return procs.members.mesh == member.proc.mesh && procs.owner_proc == 1 && !procs.stopped;
    });
    if (mesh.owner_proc != 1 || !on_own_procs || mesh.stopped) return;
    const bool reported = reported_.contains({member.inbox, rank});
    expect(exists || reported, "an actor is gone, and its owner was not told");
    expect(!(exists && reported), "a living actor was reported as failed");
    expect(!reported || failed_.contains(member) || dead_.contains(member.proc) ||
               has_lost(member.proc.host),
           "a failure was reported that never happened");
  }

  Cluster cluster_;
  Timeline& time_ = cluster_.time;
  bool with_faults_;
  bool with_workers_;
  std::optional<Fleet> fleet_;
  Outcome outcome_;
  std::map<std::uint64_t, State> states_;
  std::deque<Mesh> proc_meshes_;
  std::deque<Mesh> actor_meshes_;
  std::uint64_t sent_ = 0;
  using Receipt = std::tuple<Address, std::uint64_t, std::uint64_t>;  // with the sender and number
  std::vector<Receipt> posted_;
  std::set<Receipt> handled_;
  std::set<ProcId> interrupted_;
  std::set<Address> failed_;
  std::set<ProcId> dead_;
  std::set<std::pair<InboxId, std::uint32_t>> reported_;
  bool controller_stopped_ = false;
};

}  // namespace

Outcome run_workload(std::uint64_t seed, const Conditions& conditions) {
  return Workload(seed, conditions).run();
}

}  // namespace monarch::sim
