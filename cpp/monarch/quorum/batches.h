#pragma once

#include <string>
#include <vector>

#include "monarch/quorum/messages.h"

// This file has the forms in which orders travel down to the ranks, and their answers travel up.
namespace monarch::quorum {

/// Names one life of a relay. `kDirect` stands for the route without one.
using RelayId = std::uint64_t;
inline constexpr RelayId kDirect = 0;

/// A `Parcel` has orders for every rank of one replica. It may come twice, when the replica's
/// route changes, so a rank takes only a `number` that is higher than the last.
struct Parcel {
  ReplicaId replica = 0;
  std::uint64_t number = 0;           // from 1, or 0 if it has no orders
  std::string orders;                 // an encoded `std::vector<Order>`
  std::uint64_t abandoned_scope = 0;  // this news must not wait behind the orders
  std::uint64_t attempt_order = 0;    // the id of its order to train or to audit
  bool brings_task = false;           // the task that its orders name must travel with it

  MONARCH_FIELDS(replica, number, orders, abandoned_scope, attempt_order, brings_task)
};

/// A `Feedback` is what a rank or a relay sends up in one message.
struct Feedback {
  struct Reported {
    ReplicaId replica = 0;
    Report report;

    MONARCH_FIELDS(replica, report)
  };
  struct Beat {
    ReplicaId replica = 0;
    std::uint32_t rank = 0;  // or `kAllRanks`
    Heartbeat heartbeat;

    MONARCH_FIELDS(replica, rank, heartbeat)
  };

  RelayId relay = kDirect;
  std::vector<Reported> reports;
  std::vector<Beat> beats;

  MONARCH_FIELDS(relay, reports, beats)
};

}  // namespace monarch::quorum
