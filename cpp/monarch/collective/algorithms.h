#pragma once

#include "monarch/collective/frame_transport.h"
#include "monarch/collective/topology.h"

namespace monarch::collective {

/// Runs one rank's share of a collective, between the courier's `begin` and `end`.
///
/// Every element is reduced in an order that only the layout decides, and if several ranks want it,
/// either by one for all or by each in the same way. So all get the same bits.
void perform(const Operation& operation, const Layout& layout, int rank, Courier& courier);

}  // namespace monarch::collective
