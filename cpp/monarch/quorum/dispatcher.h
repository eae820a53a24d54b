#pragma once

#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "monarch/quorum/batches.h"
#include "monarch/quorum/coordinator.h"

namespace monarch::quorum {

/// The `Dispatcher` stands between the coordinator and the ranks. It packs the orders of all
/// replicas behind one relay into one message, and unpacks what comes back. It has no clock and
/// does no I/O. One thread.
///
/// A relay only saves messages, and may die or freeze at any time. So a replica's parcels are kept
/// until its heartbeats show that every rank has taken them, and are sent again when its route
/// changes. Its ranks then send their last reports again.
class Dispatcher {
 public:
  /// A `Commit` says that the steps before `until` count.
  struct Commit {
    Step until = 0;
    std::vector<std::uint32_t> members;  // their indices
    std::string records;
  };

  /// An `Output` is what the program that runs the replicas has to do.
  struct Output {
    std::vector<Order> orders;  // those for that program itself
    std::map<RelayId, std::vector<Parcel>> parcels;
    bool names_a_new_task = false;  // the coordinator's latest, which `brings_task` now means
    std::optional<Commit> commit;
    std::vector<RelayId> silent_relays;  // each has been closed

    bool is_empty() const {
      return orders.empty() && parcels.empty() && !commit && silent_relays.empty();
    }
  };

  /// `coordinator` must outlive it.
  explicit Dispatcher(Coordinator& coordinator) : coordinator_(coordinator) {}

  Coordinator& coordinator() { return coordinator_; }

  /// Takes what the coordinator's `advance` has returned, even if that is nothing.
  Output dispatch(std::vector<Order> orders, Instant now);
  /// Passes it on to the coordinator.
  void receive(Feedback feedback, Instant now);

  /// From now on the replica's orders take that route. Returns the parcels to send on it first.
  std::vector<Parcel> route(ReplicaId id, RelayId relay);
  void forget(ReplicaId id) { recipients_.erase(id); }
  /// A relay is watched for silence from when it is opened until it is closed.
  void open_relay(RelayId relay) { silences_[relay] = {}; }
  void close_relay(RelayId relay) { silences_.erase(relay); }

 private:
  struct Recipient {
    RelayId relay = kDirect;
    std::vector<Order> orders;  // for its next parcel
    std::vector<Parcel> untaken;
    std::uint64_t last_number = 0;
    std::uint64_t abandoned_scope = 0;
    std::uint64_t task = 0;  // the last that it was sent
  };

  static void pack(ReplicaId id, Recipient& recipient, Output& output);
  std::vector<RelayId> find_silent_relays(Instant now);

  Coordinator& coordinator_;
  std::unordered_map<ReplicaId, Recipient> recipients_;  // never gone through, so seeds replay
  std::map<RelayId, Duration> silences_;
  Instant watched_;
};

}  // namespace monarch::quorum
