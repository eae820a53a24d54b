#pragma once

#include <cstdint>
#include <vector>

#include "monarch/planner/problem.h"

namespace monarch::planner {

/// This is a group of ranks that communicate, with the worst link that any such group has.
struct CommGroup {
  std::uint32_t size = 1;
  Interconnect link;

  /// What each member sends in an all-gather or a reduce-scatter of `bytes` in all.
  double share(double bytes) const { return bytes * (size - 1) / size; }
  double seconds(double collectives, double sent_bytes) const;
};

/// This is a device, and the rows that it takes of a batch.
struct DeviceLoad {
  Device device;
  std::uint32_t rows = 0;
  friend auto operator<=>(const DeviceLoad&, const DeviceLoad&) = default;
};

/// This gives one pipeline stage's devices and communication groups.
struct StagePlacement {
  std::vector<DeviceLoad> loads;  // without repeats
  CommGroup tensor, shard, data, data_and_shard;
  CommGroup previous;  // this stage and the one before it
};

/// A placement maps a grid to a cluster's devices.
struct Placement {
  Placement(const Cluster& cluster, Grid grid, std::uint32_t batch_rows);

  Grid grid;
  std::vector<std::uint32_t> rows;  // of each data rank, by the speed of its slowest device
  std::vector<StagePlacement> stages;
  CommGroup ends;  // the first stage and the last, between which tied weights usually are
};

}  // namespace monarch::planner
