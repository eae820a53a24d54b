#include "monarch/planner/placement.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <span>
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
    CommGroup group{size, {0, std::numeric_limits<double>::infinity()}};
    for (std::uint32_t rank = first; size > 1 && rank < end; ++rank) {
      if ((rank - first) / stride % size == 0) narrow(group.link, rank, stride, size);
    }
    return group;
  }

 private:
  void narrow(Interconnect& worst, std::uint32_t first, std::uint32_t stride,
              std::uint32_t size) const {
    const auto host = [&](std::uint32_t member) {
      return cluster_.devices[first + member % size * stride].host;
    };
    double neighbours = 0;  // members in a row on one host, which pool their shares of its link
    for (std::uint32_t member = 0; member < size; ++member) {
      const std::uint32_t here = host(member);
      const std::uint32_t next = host(member + 1);
      const auto known = cluster_.links.find(std::minmax(here, next));
      Interconnect link = here == next ? cluster_.inner : cluster_.outer;
      if (known != cluster_.links.end()) link = known->second;
      ++neighbours;
      if (here != next)
        link.bytes_per_s *= std::exchange(neighbours, 0) / devices_per_host_.at(here);
      worst = {std::max(worst.latency_s, link.latency_s),
               std::min(worst.bytes_per_s, link.bytes_per_s)};
    }
  }

  const Cluster& cluster_;
  std::map<std::uint32_t, double> devices_per_host_;
};

std::vector<double> speeds(const Cluster& cluster, Grid grid) {
  std::vector<double> speeds(grid.data_ranks(), 1);
  for (std::size_t stage = 0; stage < grid.pipeline; ++stage) {
    const auto devices =
        std::span(cluster.devices).subspan(stage * grid.stage_ranks(), grid.stage_ranks());
    const double best = std::ranges::max(devices, {}, &Device::flops).flops;
    for (std::size_t rank = 0; rank < devices.size(); ++rank) {
      double& speed = speeds[rank / grid.tensor];
      speed = std::min(speed, devices[rank].flops / best);
    }
  }
  return speeds;
}

}  // namespace

double CommGroup::seconds(double collectives, double sent_bytes) const {
  if (size == 1) return 0;
  // A tree's depth, and for large groups the hops of the ring that carries the bulk.
  const double hops = std::log2(size) + (size - 2) / 8.0;
  return collectives * hops * link.latency_s + sent_bytes / link.bytes_per_s;
}

Placement::Placement(const Cluster& cluster, Grid grid, std::uint32_t batch_rows)
    : grid(grid), rows(apportion(batch_rows, speeds(cluster, grid))) {
  const Network network(cluster);
  const std::uint32_t width = grid.stage_ranks();
  for (std::uint32_t first = 0; first < width * grid.pipeline; first += width) {
    const std::uint32_t end = first + width;
    std::set<DeviceLoad> loads;
    for (std::uint32_t rank = first; rank < end; ++rank) {
      DeviceLoad load{cluster.devices[rank], rows[(rank - first) / grid.tensor]};
      load.device.host = 0;
      loads.insert(load);
    }
    stages.push_back({{loads.begin(), loads.end()},
                      network.group(first, end, 1, grid.tensor),
                      network.group(first, end, grid.tensor, grid.shard),
                      network.group(first, end, grid.tensor * grid.shard, grid.data),
                      network.group(first, end, grid.tensor, grid.data_ranks()),
                      first == 0 ? CommGroup() : network.group(first - width, first, width, 2)});
  }
  if (grid.pipeline > 1) ends = network.group(0, width, width * (grid.pipeline - 1), 2);
}

}  // namespace monarch::planner
