#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <vector>

#include "monarch/supervision/node.h"
#include "monarch/supervision/restarts.h"

namespace monarch::sim {

class Cluster;

/// One incarnation of a proc: the production `Node`, in a simulated world.
class Proc final : private Environment, public std::enable_shared_from_this<Proc> {
 public:
  Proc(Cluster& cluster, const ProcId& id);

  /// Runs `action` after `delay`, or later if frozen, or never if dead.
  void later(Duration delay, std::function<void()> action);

  const ProcId id;
  const std::uint64_t incarnation;  // unique in the cluster
  Node node;
  bool alive = true;

 private:
  friend class Cluster;

  Instant now() override;
  void transmit(const ProcId& to, Message message) override;
  void notify(Signal signal) override;
  void tick_by(Instant when) override;
  void end_procs(HostId host, MeshId mesh, bool by_force) override;
  void show_activity(InboxId, std::string_view, std::string_view) override {}
  void forget_activity(InboxId) override {}
  void warn(const std::string&) override {}

  /// Behind everything else that is on its way from `from`.
  void arrive_from(const ProcId& from, std::function<void()> action);
  void hear_of_loss(const ProcId& proc, const Failure& why);
  void run_due();

  Cluster& cluster_;
  std::map<ProcId, std::weak_ptr<Proc>> links_;  // each is bound to one incarnation
  std::map<ProcId, Instant> last_arrival_;
  std::multiset<ProcId> unheard_losses_;
  std::map<std::uint64_t, std::weak_ptr<Proc>> peers_;  // who hears of its end
  std::deque<std::function<void()>> due_;
  Instant frozen_until_;
  Instant tick_at_ = kNever;
  Instant cut_at_ = kNever;  // once it is killed, what would arrive later is lost
};

/// Procs on one thread and one clock, with a model of the links and of the host agent. Everything
/// that happens follows from the seed.
class Cluster {
 public:
  /// The program that the procs run.
  class Program {
   public:
    virtual ~Program() = default;
    virtual void started(Proc& proc) = 0;
    virtual void signalled(Proc& proc, Signal signal) = 0;
    virtual void arriving(Proc& proc, const ProcId& from, const Message& message) = 0;
    virtual void ended(Proc& proc, const Failure& why) = 0;
  };

  Cluster(std::uint64_t seed, const Limits& limits, Program& program);

  Proc& start_controller();
  Members spawn_procs(Proc& owner, InboxId actor, Index count, const control::Restart& restart);
  /// Ends `proc` as its agent would see it: `Cause::died` for a crash, `stopped` for an exit.
  void end(Proc& proc, Cause cause);
  void freeze(Proc& proc, Duration duration);

  void after(Duration delay, std::function<void()> action);
  /// False if events are still due after `limit` of simulated time.
  bool run_until_quiet(Duration limit);

  /// From 0 to just below `bound`. The standard distributions differ between libraries.
  std::uint64_t random(std::uint64_t bound) { return random_() % bound; }
  /// Mostly far below `longest`.
  Duration random_delay(Duration longest);
  std::vector<std::shared_ptr<Proc>> living() const;
  /// Of every message so far, and when it arrived.
  std::uint64_t digest() const { return digest_; }

 private:
  friend class Proc;
  struct Mesh {
    ProcId owner;
    Restarts restarts;
  };

  void start(const ProcId& id, Duration delay);
  void announce(Proc& dead, const Failure& why);
  void end_mesh(MeshId mesh, bool by_force);

  std::mt19937_64 random_;
  Limits limits_;
  Program& program_;
  Instant now_;
  std::multimap<Instant, std::function<void()>> events_;
  std::uint64_t incarnations_ = 0;
  std::uint64_t digest_ = 0;
  std::map<ProcId, std::shared_ptr<Proc>> procs_;
  std::map<ProcId, Failure> ended_;
  std::map<MeshId, Mesh> meshes_;
};

}  // namespace monarch::sim
