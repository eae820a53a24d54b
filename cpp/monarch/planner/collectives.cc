#include "monarch/planner/collectives.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace monarch::planner {
namespace {

/// NCCL takes the fastest of three protocols for each size, which trade latency for bandwidth.
struct Protocol {
  double inner_hop_s;
  double outer_hop_s;
  double bandwidth_share;
};

// LL, LL128 and Simple on a ring, with the figures of NCCL's own tuning model.
constexpr std::array kProtocols{Protocol{0.6e-6, 2.7e-6, 0.5}, Protocol{1.9e-6, 4e-6, 0.92},
                                Protocol{3.4e-6, 14e-6, 1}};

}  // namespace

double CommGroup::seconds(double collectives, double sent_bytes) const {
  if (size == 1) return 0;
  if (!uses_nccl) {
    // A tree's depth, and for large groups the hops of the ring that carries the bulk.
    const double hops = std::log2(size) + (size - 2) / 8.0;
    return collectives * hops * link.latency_s + sent_bytes / link.bytes_per_s;
  }
  const double outer_hops = std::min(crossings, size - 1);
  double best = std::numeric_limits<double>::infinity();
  for (const Protocol& protocol : kProtocols) {
    const double latency_s = link.latency_s + outer_hops * protocol.outer_hop_s +
                             (size - 1 - outer_hops) * protocol.inner_hop_s;
    best = std::min(
        best, collectives * latency_s + sent_bytes / link.bytes_per_s / protocol.bandwidth_share);
  }
  return best;
}

double CommGroup::all_to_all_seconds(double collectives, double sent_bytes) const {
  if (size == 1) return 0;
  double transfer_s = sent_bytes / link.bytes_per_s;
  if (crossings > 0) {
    const double elsewhere = size - double(size) / crossings;
    transfer_s = sent_bytes * elsewhere / (size - 1) / own_outer_bytes_per_s;
  }
  return collectives * std::log2(size) * link.latency_s + transfer_s;
}

}  // namespace monarch::planner
