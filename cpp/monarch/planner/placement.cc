#include "monarch/planner/placement.h"

#include <algorithm>
#include <limits>
#include <set>
#include <unordered_map>
#include <utility>

#include "monarch/planner/batch_partition.h"

namespace monarch::planner {
namespace {

class Network {
 public:
  explicit Network(const Cluster& cluster) : cluster_(cluster) {
    for (const Device& device : cluster.devices) ++devices_per_host_[device.host];
  }

  /// Over the groups of `size` ranks, `stride` apart, that begin in `[first, end)`.
  CommGroup group(std::uint32_t first, std::uint32_t end, std::uint32_t stride,
                  std::uint32_t size) const {
    constexpr double kUnlimited = std::numeric_limits<double>::infinity();
    CommGroup group{size, {0, kUnlimited}, 0, kUnlimited, cluster_.devices[first].is_gpu};
    for (std::uint32_t rank = first; size > 1 && rank < end; ++rank) {
      if ((rank - first) / stride % size == 0) narrow(group, rank, stride);
    }
    return group;
  }

 private:
  void narrow(CommGroup& worst, std::uint32_t first, std::uint32_t stride) const {
    const auto host = [&](std::uint32_t member) {
      return cluster_.devices[first + member % worst.size * stride].host;
    };
    double neighbours = 0;
    std::uint32_t crossings = 0;
    for (std::uint32_t member = 0; member < worst.size; ++member) {
      const std::uint32_t here = host(member);
      const std::uint32_t next = host(member + 1);
      const auto known = cluster_.links.find(std::minmax(here, next));
      Interconnect link = here == next ? cluster_.inner : cluster_.outer;
      if (known != cluster_.links.end()) link = known->second;
      ++neighbours;
      if (here != next) {
        ++crossings;
        link.bytes_per_s /= devices_per_host_.at(here);
        worst.own_outer_bytes_per_s = std::min(worst.own_outer_bytes_per_s, link.bytes_per_s);
        link.bytes_per_s *= std::exchange(neighbours, 0);
      }
      worst.link = {std::max(worst.link.latency_s, link.latency_s),
                    std::min(worst.link.bytes_per_s, link.bytes_per_s)};
    }
    worst.crossings = std::max(worst.crossings, crossings);
  }

  const Cluster& cluster_;
  std::unordered_map<std::uint32_t, double> devices_per_host_;
};

std::vector<double> speeds(const Cluster& cluster, Grid grid) {
  std::vector<double> speeds(grid.data_ranks(), 1);
  const std::uint32_t width = grid.stage_ranks();
  for (std::uint32_t first = 0; first < width * grid.pipeline; first += width) {
    double best = 0;
    for (std::uint32_t rank = 0; rank < width; ++rank)
      best = std::max(best, cluster.devices[first + rank].flops);
    for (std::uint32_t rank = 0; rank < width; ++rank) {
      double& speed = speeds[grid.data_rank_of(rank)];
      speed = std::min(speed, cluster.devices[first + rank].flops / best);
    }
  }
  return speeds;
}

}  // namespace

Placement::Placement(const Cluster& cluster, Grid grid, std::uint32_t batch_rows)
    : grid(grid), rows(apportion(batch_rows, speeds(cluster, grid))) {
  const Network network(cluster);
  const std::uint32_t width = grid.stage_ranks();
  for (std::uint32_t first = 0; first < width * grid.pipeline; first += width) {
    const std::uint32_t end = first + width;
    std::set<DeviceLoad> loads;
    for (std::uint32_t rank = first; rank < end; ++rank) {
      DeviceLoad load{cluster.devices[rank], rows[grid.data_rank_of(rank - first)]};
      load.device.host = 0;
      loads.insert(load);
    }
    const auto group = [&](std::uint32_t stride, std::uint32_t size) {
      return network.group(first, end, stride, size);
    };
    StagePlacement& stage = stages.emplace_back();
    stage.loads.assign(loads.begin(), loads.end());
    stage.tensor = group(1, grid.tensor);
    stage.expert = group(grid.tensor, grid.expert);
    stage.context = group(grid.tensor * grid.expert, grid.context);
    stage.data = group(grid.tensor * grid.shards(), grid.data);
    stage.shard = group(grid.tensor, grid.shards());
    stage.expert_shard = grid.expert == 1
                             ? stage.shard
                             : group(grid.tensor * grid.expert, grid.shard * grid.context);
    stage.replicated = group(grid.tensor, grid.data * grid.shards());
    if (first > 0) {
      stage.previous = network.group(first - width, first, width, 2);
    } else if (grid.pipeline > 1) {
      stage.previous = network.group(0, width, width * (grid.pipeline - 1), 2);
    }
  }
}

}  // namespace monarch::planner
