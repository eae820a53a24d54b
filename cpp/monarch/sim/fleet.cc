#include "monarch/sim/fleet.h"

namespace monarch::sim {
namespace {

using namespace std::chrono_literals;

constexpr Index kHostsOfProcMeshMax = 10;

bool is_protocol_error(const Failure& why) {
  return why.report.find("could not take") != std::string::npos;
}

}  // namespace

Fleet::Fleet(Cluster& cluster, bool with_faults) : cluster_(cluster), with_faults_(with_faults) {
  for (auto left = 1 + time_.random(2); left > 0; --left) {
    const HostIndex hosts = one_in(20) ? 80 : 1 + time_.random(24);
    const HostIndex via = !meshes_.empty() && one_in(3) ? 1 : 0;
    meshes_.push_back(cluster_.attach(hosts, time_.random(3), via, one_in(2)));
  }
}

Members Fleet::some_hosts() {
  const Members& all = meshes_[time_.random(meshes_.size())];
  const auto begin = static_cast<Index>(time_.random(all.count()));
  const auto step = static_cast<Index>(one_in(2) ? 1 : 1 + time_.random(7));
  const Index end = std::min(all.count(), begin + (step * kHostsOfProcMeshMax));
  return all.with_view(all.view.select("hosts", begin, end, step));
}

void Fleet::disturb() {
  if (one_in(2)) cluster_.fill_vacancies();
  const std::size_t machine = 1 + time_.random(cluster_.machines() - 1);
  Duration duration = time_.jitter(3 * Cluster::kLivenessTimeout);
  if (one_in(3)) duration *= 4;
  if (!with_faults_ || one_in(2)) {
    for (Gateway* gateway : cluster_.gateways(one_in(3) ? 0 : machine))
      gateway->reset_connections(2);
  } else if (one_in(3)) {
    cluster_.crash(machine);
  } else if (one_in(2)) {
    cluster_.pause(machine, duration);
  } else {
    cluster_.partition(Ranges(machine, machine + 1 + time_.random(4)), duration);
  }
}

bool Fleet::has_lost(HostId host) const {
  return !cluster_.membership().is_forwarder(index_of(host));
}

bool Fleet::come_to_rest() {
  while (time_.run_until_quiet(1h, 3 * Cluster::kLivenessTimeout)) {
    if (!cluster_.fill_vacancies()) return true;
  }
  return false;
}

std::vector<Gateway*> Fleet::gateways() const {
  std::vector<Gateway*> all;
  for (std::size_t machine = 0; machine < cluster_.machines(); ++machine) {
    for (Gateway* gateway : cluster_.gateways(machine)) all.push_back(gateway);
  }
  return all;
}

void Fleet::check_and_end(Outcome& outcome) {
  const auto expect = [&](bool holds, const char* otherwise) {
    if (!holds) outcome.violations.emplace_back(otherwise);
  };
  for (const cluster::Entry& entry : cluster_.membership().log()) {
    const auto* death = std::get_if<cluster::HostsDead>(&entry);
    if (death == nullptr) continue;
    expect(with_faults_, "a healthy host was declared dead");
    expect(!is_protocol_error(death->failure), "a host broke the protocol");
    ++outcome.hosts_lost;
    outcome.spares_used += death->spare != 0 ? 1 : 0;
    outcome.vacancies += death->vacates() ? 1 : 0;
  }
  for (Gateway* gateway : gateways()) {
    const bool counted = !cluster_.membership().has_ended(gateway->protocol.neighbours().self());
    expect(counted == gateway->alive, "a host and the controller disagree on whether it is alive");
    expect(!gateway->departure || !is_protocol_error(*gateway->departure),
           "a host broke the protocol");
    expect(!gateway->alive || gateway->protocol.at_rest(), "a letter was never delivered");
  }
  Gateway& own = *cluster_.gateways(0)[0];
  own.later({}, [&own] { own.protocol.end({}); });
  come_to_rest();
  for (const Gateway* gateway : gateways()) expect(!gateway->alive, "a host outlived the job");
}

}  // namespace monarch::sim
