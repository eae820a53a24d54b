#include "monarch/sim/workload.h"

#include "monarch/sim/cluster.h"
#include "monarch/wire/codec.h"

namespace monarch::sim {
namespace {

using namespace std::chrono_literals;

constexpr int kTurns = 150;
constexpr std::size_t kProcsMax = 12;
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
  Workload(std::uint64_t seed, bool with_faults)
      : cluster_(seed, kLimits, *this), with_faults_(with_faults) {}

  Outcome run() {
    Proc& controller = cluster_.start_controller();
    spawn_actors(controller, kRootInbox, spawn_procs(controller, kRootInbox));
    Duration at{};
    for (int i = 0; i < kTurns; ++i)
      cluster_.after(at += cluster_.random_delay(50ms), [&] { turn(); });
    expect(cluster_.run_until_quiet(1h), "the cluster never came to rest");
    check_at_rest();
    controller.node.stop_proc(controller.node.stop_request("the end"));
    expect(cluster_.run_until_quiet(1h), "the cluster never came to rest after the stop");
    expect(controller_stopped_, "the controller's stop never completed");
    expect(cluster_.living().size() == 1, "a proc outlived the controller");
    outcome_.digest = cluster_.digest();
    return outcome_;
  }

 private:
  struct Actor {
    std::map<std::uint64_t, std::uint64_t> last_numbers;
    std::map<ProcId, std::uint64_t> unread_bytes;
    std::shared_ptr<Call> stopping_owned;
    bool busy = false;
  };
  struct State {
    std::map<InboxId, Actor> actors;
    std::vector<std::shared_ptr<Call>> calls;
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
  bool one_in(std::uint64_t count) { return cluster_.random(count) == 0; }
  template <class Items>
  auto& any_of(Items& items) {
    return *std::next(items.begin(), static_cast<std::ptrdiff_t>(cluster_.random(items.size())));
  }
  State& state(const Proc& proc) { return states_.at(proc.incarnation); }

  Members spawn_procs(Proc& proc, InboxId owner) {
    const control::Restart restart{with_faults_ && one_in(2) ? 2U : 0U, 1min,
                                   cluster_.random_delay(100ms), one_in(3)};
    const auto count = static_cast<Index>(1 + cluster_.random(4));
    proc_meshes_.push_back(
        {cluster_.spawn_procs(proc, owner, count, restart), proc.incarnation, owner});
    return proc_meshes_.back().members;
  }

  void spawn_actors(Proc& proc, InboxId owner, Members procs) {
    procs.inbox = proc.node.owned.spawn_actors(owner, "actors", "Actor", procs, {});
    actor_meshes_.push_back({procs, proc.incarnation, owner});
  }

  Members some_of(const Members& all) {
    const auto begin = static_cast<Index>(cluster_.random(all.count()));
    return one_in(2) ? all
                     : all.with_view(all.view.select("n", begin, all.count(), one_in(2) ? 1 : 2));
  }

  // Some actor does something.
  void turn() {
    const auto living = cluster_.living();
    Proc& proc = *(one_in(3) ? living.front() : any_of(living));
    const bool is_controller = &proc == living.front().get();
    if (with_faults_ && !is_controller && one_in(10)) {
      one_in(3) ? cluster_.freeze(proc, cluster_.random_delay(20s))
                : cluster_.end(proc, Cause::died);
      return;
    }
    proc.later({}, [this, &proc, is_controller, crowded = living.size() >= kProcsMax] {
      const auto& [id, actor] = any_of(state(proc).actors);
      if (actor.stopping_owned || (id == kRootInbox && !is_controller)) return;
      if (one_in(12) && !crowded) {
        spawn_actors(proc, id, spawn_procs(proc, id));
      } else if (one_in(12)) {
        spawn_actors(proc, id, some_of(any_of(proc_meshes_).members));
      } else if (with_faults_ && one_in(6)) {
        stop_or_cancel(proc);
      } else {
        for (auto left = 1 + cluster_.random(8); left > 0; --left) send(proc, id);
      }
    });
  }

  void stop_or_cancel(Proc& proc) {
    auto& calls = state(proc).calls;
    Mesh& mesh = any_of(one_in(3) ? proc_meshes_ : actor_meshes_);
    if (mesh.owner_proc == proc.incarnation) {
      calls.push_back(proc.node.owned.stop(owned_id(mesh.members), proc.node.stop_request("stop")));
      mesh.stopped = true;
    } else if (!calls.empty()) {
      proc.node.outbox.cancel(calls.back()->id);
    }
  }

  void send(Proc& proc, InboxId sender) {
    Outbox& outbox = proc.node.outbox;
    const auto members = std::make_shared<Members>(some_of(any_of(actor_meshes_).members));
    const Audience audience = one_in(5) ? outbox.pick(members) : Audience::all(members);
    const Note note{proc.incarnation, ++state(proc).sent,
                    std::string(cluster_.random(kPaddingMax), ' ')};
    const Message message{.header = {.flags = kReturnable, .sender = sender},
                          .body = Buffer::copy_of(encode(note))};
    if (!outbox.has_room(audience, message)) return;
    const std::uint64_t queued = outbox.lanes().queued_bytes();
    if (one_in(2)) {
      state(proc).calls.push_back(outbox.call(audience, message));
    } else {
      outbox.post(audience, message);
    }
    outcome_.held_back += outbox.lanes().queued_bytes() > queued ? 1 : 0;
    sent_ += audience.count();
  }

  void started(Proc& proc) override { states_[proc.incarnation].actors[kRootInbox] = {}; }

  void arriving(Proc& proc, const ProcId& from, const Message& message) override {
    Actor* actor = find(state(proc).actors, message.header.inbox);
    if (with_faults_ || message.header.kind != Kind::request || actor == nullptr) return;
    expect(actor->unread_bytes[from] < kLimits.mailbox_bytes, "a mailbox went past its bound");
    actor->unread_bytes[from] += Lanes::cost(message);
  }

  void ended(Proc& proc, const Failure& why) override {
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
      } else if (proc.id.mesh == control::kControllerMesh) {
        controller_stopped_ = true;
      } else {
        cluster_.end(proc, Cause::stopped);
      }
    }
  }

  void handle(Proc& proc, InboxId id, const Delivery& mail) {
    Actor& actor = state(proc).actors.at(id);
    const auto note = decode<Note>(mail.message.body.view());
    expect(std::exchange(actor.last_numbers[note.sender], note.number) < note.number,
           "a message was handled out of order");
    expect(handled_.emplace(Address{proc.id, id}, note.sender, note.number).second,
           "a message was handled twice");
    auto& unread = actor.unread_bytes[mail.from];
    unread -= std::min(unread, Lanes::cost(mail.message));
    ++outcome_.handled;
    actor.busy = true;
    const Port port{mail.from, mail.message.header.call, {}, mail.message.header.rank};
    proc.later(cluster_.random_delay(with_faults_ && one_in(200) ? 60s : 30ms),
               [this, &proc, id, port] {
                 state(proc).actors.at(id).busy = false;
                 if (with_faults_ && one_in(60)) {
                   fail(proc, id);
                 } else if (port.call != kNoCall) {
                   proc.node.outbox.reply(port, Status::value, {});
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
      expect(proc->node.outbox.lanes().queued_bytes() == 0, "a send queue never emptied");
    }
    expect(with_faults_ || (outcome_.handled == sent_ && outcome_.failed_calls == 0),
           "a message was lost although nothing failed");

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
    expect(!reported || failed_.contains(member) || dead_.contains(member.proc),
           "a failure was reported that never happened");
  }

  Cluster cluster_;
  bool with_faults_;
  Outcome outcome_;
  std::map<std::uint64_t, State> states_;
  std::deque<Mesh> proc_meshes_;
  std::deque<Mesh> actor_meshes_;
  std::uint64_t sent_ = 0;
  std::set<std::tuple<Address, std::uint64_t, std::uint64_t>> handled_;
  std::set<Address> failed_;
  std::set<ProcId> dead_;
  std::set<std::pair<InboxId, std::uint32_t>> reported_;
  bool controller_stopped_ = false;
};

}  // namespace

Outcome run_workload(std::uint64_t seed, bool with_faults) {
  return Workload(seed, with_faults).run();
}

}  // namespace monarch::sim
