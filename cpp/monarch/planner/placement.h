#pragma once

#include <cstdint>
#include <vector>

#include "monarch/planner/collectives.h"
#include "monarch/planner/problem.h"

namespace monarch::planner {

/// This is a device, and the rows that it takes of a batch.
struct DeviceLoad {
  Device device;
  std::uint32_t rows = 0;
  friend auto operator<=>(const DeviceLoad&, const DeviceLoad&) = default;
};

/// This gives one pipeline stage's devices and communication groups.
struct StagePlacement {
  std::vector<DeviceLoad> loads;  // without repeats
  CommGroup tensor, expert, context, data;
  CommGroup shard;         // over which a weight is sharded
  CommGroup expert_shard;  // the same for an expert's
  CommGroup replicated;    // all that have a weight which is not sharded
  CommGroup previous;      // this stage and the one before it, or for the first the last
};

/// A placement maps a grid to a cluster's devices.
struct Placement {
  Placement(const Cluster& cluster, Grid grid, std::uint32_t batch_rows);

  Grid grid;
  std::vector<std::uint32_t> rows;  // of each data rank, by the speed of its slowest device
  std::vector<StagePlacement> stages;
};

}  // namespace monarch::planner
