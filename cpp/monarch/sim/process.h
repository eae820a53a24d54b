#pragma once

#include <list>
#include <memory>
#include <set>

#include "monarch/sim/timeline.h"
#include "monarch/supervision/node.h"

namespace monarch::sim {

class Host;

/// A process is one incarnation of a proc or a gateway, with a model of its links to others on its
/// host.
class Process : public std::enable_shared_from_this<Process> {
 public:
  using Noise = Timeline::Noise;

  Process(Host& host, const ProcId& id);
  virtual ~Process() = default;

  /// Runs `action` after `delay`, or later if frozen, or never if dead.
  void later(Duration delay, std::function<void()> action, Noise noise = Noise::loud);
  void freeze(Duration duration);
  /// With `crash`, what it had not yet written to its rings is lost.
  void die(bool crash);
  /// Its peers hear of its end.
  void announce(const Failure& why);
  void subscribe(Process& listener) { peers_[listener.incarnation] = listener.weak_from_this(); }
  void send(const ProcId& to, const Message& message);
  void hear_of_loss(const ProcId& proc, const Failure& why);

  Host& host;
  Timeline& time;
  const ProcId id;
  const std::uint64_t incarnation;  // unique in the cluster
  bool alive = true;
  std::uint64_t messages_sent = 0;

 protected:
  virtual void receive(const ProcId& from, const Message& message) = 0;
  virtual void peer_dying(const ProcId& proc) = 0;
  virtual void peer_lost(const ProcId& proc, const Failure& why) = 0;
  virtual void tick() = 0;
  virtual void run_pending() {}

  void set_alarm(Instant when, Noise noise);
  /// Pays for one message, and returns how long from now it is until that is done.
  Duration work();

 private:
  /// Behind everything else that is on its way from `from`.
  void arrive_from(const ProcId& from, Duration delay, std::function<void()> action);
  void run_due();

  std::map<ProcId, std::weak_ptr<Process>> links_;  // each is bound to one incarnation
  std::map<ProcId, Instant> last_arrival_;
  std::multiset<ProcId> unheard_losses_;
  std::map<std::uint64_t, std::weak_ptr<Process>> peers_;  // who hears of its end
  std::list<std::function<void()>> due_;
  Instant frozen_until_;
  Instant wakes_at_;
  Instant alarm_ = kNever;
  Instant cut_at_ = kNever;  // once it is killed, what was sent later is lost
};

/// This is the production `Node`, in the simulated world.
class Proc final : public Process, private actor::Environment {
 public:
  Proc(Host& host, const ProcId& id);

  supervision::Node node;

 private:
  Instant now() override { return time.now(); }
  void transmit(const ProcId& to, Message message) override { send(to, message); }
  void notify(Signal signal) override;
  void tick_by(Instant when) override { set_alarm(when, Noise::loud); }
  void tell_agent(const control::ToAgent& request) override;
  void show_activity(InboxId, std::string_view, std::string_view) override {}
  void forget_activity(InboxId) override {}
  void warn(const std::string&) override {}

  void receive(const ProcId& from, const Message& message) override;
  void peer_dying(const ProcId& proc) override { node.proc_dying(proc); }
  void peer_lost(const ProcId& proc, const Failure& why) override { node.proc_lost(proc, why); }
  void tick() override { node.tick(); }
};

}  // namespace monarch::sim
