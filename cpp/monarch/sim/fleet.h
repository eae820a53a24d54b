#pragma once

#include "monarch/sim/cluster.h"
#include "monarch/sim/workload.h"

namespace monarch::sim {

/// A fleet is the workers under a random program: one or two meshes of them, whose machines it
/// disturbs.
class Fleet {
 public:
  /// Without faults, connections are only reset.
  Fleet(Cluster& cluster, bool with_faults);

  Members some_hosts();
  void disturb();
  /// Whether the host has died, even if a spare took its place.
  bool has_lost(HostId host) const;
  bool come_to_rest();
  /// Checks the hosts at rest, ends the job, and checks that none outlives it.
  void check_and_end(Outcome& outcome);

 private:
  bool one_in(std::uint64_t count) { return time_.random(count) == 0; }
  std::vector<Gateway*> gateways() const;

  Cluster& cluster_;
  Timeline& time_ = cluster_.time;
  bool with_faults_;
  std::vector<Members> meshes_;
};

}  // namespace monarch::sim
