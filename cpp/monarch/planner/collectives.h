#pragma once

#include <cstdint>

#include "monarch/planner/problem.h"

namespace monarch::planner {

/// This is a group of ranks that communicate, with the worst links that any such group has.
struct CommGroup {
  std::uint32_t size = 1;
  /// The slowest link of a ring. Members in a row on one host pool their shares of its link.
  Interconnect link;
  /// How many of the ring's hops lead to another host.
  std::uint32_t crossings = 0;
  /// What one member alone can send to other hosts.
  double own_outer_bytes_per_s = 0;
  bool uses_nccl = false;

  /// What each member sends in an all-gather or a reduce-scatter of `bytes` in all.
  double share(double bytes) const { return bytes * (size - 1) / size; }
  /// The time of so many collectives around the ring, in which each member sends `sent_bytes`.
  double seconds(double collectives, double sent_bytes) const;
  /// The same for all-to-alls, in which each member sends straight to each other.
  double all_to_all_seconds(double collectives, double sent_bytes) const;
};

}  // namespace monarch::planner
