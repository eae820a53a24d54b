#pragma once

#include <deque>
#include <vector>

#include "monarch/sim/gateway.h"
#include "monarch/sim/host.h"

namespace monarch::sim {

/// A cluster simulates machines on one thread and one clock. Everything that happens follows from
/// the seed. Machine 0 is the controller's, and each other runs a worker.
class Cluster {
 public:
  static constexpr Duration kLivenessTimeout = std::chrono::seconds(10);

  /// The program that the procs run.
  class Program {
   public:
    virtual ~Program() = default;
    virtual void started(Proc& proc) = 0;
    virtual void signalled(Proc& proc, Signal signal) = 0;
    virtual void arriving(Proc& /*proc*/, const ProcId& /*from*/, const Message& /*message*/) {}
    virtual void ended(Proc& /*proc*/, const Failure& /*why*/) {}
  };

  Cluster(std::uint64_t seed, const Limits& limits, Program& program,
          const Latencies& latencies = {});

  Proc& start_controller();
  /// Adds a machine for each host and spare, and returns the hosts. With `via`, their tree hangs
  /// below that host.
  Members attach(HostIndex hosts, HostIndex spares = 0, HostIndex via = 0, bool refillable = false);

  /// Gives each vacant host the worker of a machine that is well, or now and then gives it up.
  /// False if there is none.
  bool fill_vacancies();

  void crash(std::size_t machine);
  /// Its gateways do not run for that long. Its procs do.
  void pause(std::size_t machine, Duration duration);
  /// These machines reach each other, and no others, for that long.
  void partition(const Ranges& machines, Duration duration);

  std::vector<std::shared_ptr<Proc>> living() const;
  /// Returns every gateway that the machine has run.
  const std::vector<Gateway*>& gateways(std::size_t machine) const {
    return machines_[machine].gateways;
  }
  std::size_t machines() const { return machines_.size(); }
  /// Returns the controller's membership log.
  const cluster::MembershipLog& membership() const {
    return gateways(0)[0]->protocol.neighbours().membership();
  }
  /// Of every message so far, and when it arrived.
  std::uint64_t digest() const { return digest_; }

  // For its parts.

  bool can_reach(std::size_t from, std::size_t to) const;
  bool has_crashed(std::size_t machine) const { return machines_[machine].crashed; }
  /// What a worker does with a greeting. Null if it knows no such incarnation.
  Gateway* gateway_for(std::size_t machine, const cluster::Greeting& greeting);
  void note_arrival(std::uint64_t receiver);

  Timeline time;
  const Limits limits;
  Program& program;
  std::uint64_t incarnations = 0;

 private:
  struct Machine {
    std::vector<Gateway*> gateways;
    Instant paused_until;
    bool crashed = false;
  };

  Gateway& add_gateway(Host& host, std::size_t machine,
                       const cluster::HostIncarnation& host_incarnation);

  std::deque<Host> hosts_;
  std::vector<Machine> machines_{1};
  std::list<Ranges> partitions_;
  Proc* controller_ = nullptr;
  std::uint64_t digest_ = 0;
};

}  // namespace monarch::sim
