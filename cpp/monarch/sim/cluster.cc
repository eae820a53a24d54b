#include "monarch/sim/cluster.h"

#include <algorithm>

namespace monarch::sim {
namespace {

using namespace std::chrono_literals;

constexpr HostId kJob{kHostsMax};
// Each host keeps every address, and this process keeps every host. So past this many, addresses
// are left empty, which stands for the machine with the host's index.
constexpr HostIndex kAddressesMax = 1024;

}  // namespace

Cluster::Cluster(std::uint64_t seed, const Limits& limits, Program& program,
                 const Latencies& latencies)
    : time(seed, latencies), limits(limits), program(program) {}

Proc& Cluster::start_controller() {
  controller_ = &hosts_.emplace_back(*this, kJob).start({kJob, kControllerMesh, 0}, 0s);
  return *controller_;
}

Gateway& Cluster::add_gateway(Host& host, std::size_t machine,
                              const cluster::HostIncarnation& host_incarnation) {
  const auto gateway = std::make_shared<Gateway>(host, machine, host_incarnation, kLivenessTimeout);
  host.gateway = gateway;
  gateway->freeze(machines_[machine].paused_until - time.now());
  return *machines_[machine].gateways.emplace_back(gateway.get());
}

Members Cluster::attach(HostIndex hosts, HostIndex spares, HostIndex via, bool refillable) {
  const auto first = static_cast<HostIndex>(machines_.size());
  if (first == 1) add_gateway(hosts_.front(), 0, {});
  control::Group group{
      first, hosts + spares, via, "", spares, kLivenessTimeout, 2 * kLivenessTimeout,
      "",    refillable};
  for (HostIndex i = first; i < first + group.count; ++i) {
    group.addresses += (group.count <= kAddressesMax ? std::to_string(i) : "") + '\n';
  }
  machines_.resize(first + group.count);
  controller_->node.context.transmit(gateway_of(kJob),
                                     actor::for_gateway(control::Attach{group, {}}));
  return Members::gateways(kJob, {{"hosts"}, {first, {hosts}, {1}}});
}

bool Cluster::fill_vacancies() {
  supervision::Node& node = controller_->node;
  const Ranges vacant = std::exchange(node.vacancies, {});
  for (const auto [begin, end] : vacant.spans()) {
    for (HostIndex host = begin; host < end; ++host) {
      control::ToGateway answer = control::Release{Ranges::only(host), {.cause = Cause::died}};
      if (time.random(4) != 0) {
        answer = control::Refill{host, std::to_string(machines_.size())};
        machines_.emplace_back();
      }
      node.context.transmit(gateway_of(kJob), actor::for_gateway(answer));
    }
  }
  return !vacant.empty();
}

Gateway* Cluster::gateway_for(std::size_t machine, const cluster::Greeting& greeting) {
  for (Gateway* gateway : gateways(machine)) {
    if (gateway->protocol.neighbours().self() == greeting.to)
      return gateway->alive ? gateway : nullptr;
  }
  if (!greeting.may_open) return nullptr;
  return &add_gateway(hosts_.emplace_back(*this, host_at(kJob, greeting.to.host)), machine,
                      greeting.to);
}

void Cluster::crash(std::size_t machine) {
  machines_[machine].crashed = true;
  for (Gateway* gateway : gateways(machine)) gateway->crash();
  time.after(kLivenessTimeout, [] {});  // it is not quiet before that has been noticed
}

void Cluster::pause(std::size_t machine, Duration duration) {
  machines_[machine].paused_until =
      std::max(machines_[machine].paused_until, time.now() + duration);
  for (Gateway* gateway : gateways(machine)) gateway->freeze(duration);
  time.after(duration, [] {});
}

void Cluster::partition(const Ranges& machines, Duration duration) {
  time.after(duration, [this, cut = partitions_.insert(partitions_.end(), machines)] {
    partitions_.erase(cut);
    for (const Machine& machine : machines_) {
      for (Gateway* gateway : machine.gateways) gateway->retransmit();
    }
  });
}

bool Cluster::can_reach(std::size_t from, std::size_t to) const {
  return std::ranges::all_of(
      partitions_, [&](const Ranges& cut) { return cut.contains(from) == cut.contains(to); });
}

void Cluster::note_arrival(std::uint64_t receiver) {
  digest_ = (digest_ * 1099511628211U) ^ receiver ^
            static_cast<std::uint64_t>(time.now().time_since_epoch().count());
}

std::vector<std::shared_ptr<Proc>> Cluster::living() const {
  std::vector<std::shared_ptr<Proc>> all;
  for (const Host& host : hosts_) {
    for (const auto& [id, proc] : host.procs()) all.push_back(proc);
  }
  return all;
}

}  // namespace monarch::sim
