#pragma once

#include "monarch/collective/frame_transport.h"
#include "monarch/collective/topology.h"

namespace monarch::collective {

/// Runs one rank's share of a collective, between the transport's `begin` and `end`.
///
/// Every element is reduced in an order that only the topology decides, and if several ranks want
/// it, either by one for all or by each in the same way. So all get the same bits.
void execute(const Operation& operation, const Topology& topology, int rank,
             FrameTransport& transport);

}  // namespace monarch::collective
