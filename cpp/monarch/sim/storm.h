#pragma once

#include <cstdint>

namespace monarch::sim {

/// This counts what a storm of faults has done to a job.
struct StormDamage {
  std::uint64_t hosts_struck = 0;  // crashed, or cut off or paused for too long
  std::uint64_t hosts_lost = 0;
  std::uint64_t survivors = 0;    // procs
  std::uint64_t out_of_step = 0;  // survivors that missed a cast, or got one twice or out of order
};

/// Sends numbered casts to 8 actors on each of at least 100 `hosts`, while connections are reset,
/// and forwarders crash, pause and are cut off.
StormDamage cast_through_a_storm(std::uint64_t seed, std::uint32_t hosts);

}  // namespace monarch::sim
