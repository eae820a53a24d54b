#pragma once

#include <cstdint>

#include "monarch/base/time.h"

namespace monarch::sim {

/// This is the measured cost of one mesh-wide call.
struct CallCost {
  Duration latency{};
  std::uint64_t controller_messages = 0;  // that its process sent
  std::uint64_t gateway_messages = 0;     // that its host sent to others
  std::uint64_t replies = 0;
  std::uint64_t reply_messages = 0;  // in which those reached it
  std::uint64_t links_max = 0;       // of any host
};

/// One call to 8 actors on each of `hosts`, which all reply alike, over links of 100 µs. Each
/// message takes `message_cost` of its sender's time, and as much of its receiver's.
CallCost measure_mesh_wide_call(std::uint32_t hosts, Duration message_cost);

}  // namespace monarch::sim
