#pragma once

#include <map>
#include <optional>
#include <vector>

#include "monarch/quorum/batches.h"
#include "monarch/quorum/heartbeat_merger.h"

namespace monarch::quorum {

/// A `Relay` merges the reports and heartbeats of some replicas on their way to the coordinator. It
/// holds the reports on an attempt until all of its ranks have answered, so a step costs the
/// supervisor one message from it. It decides nothing, has no clock and does no I/O. One thread.
class Relay {
 public:
  /// Reports whose records add up to this go on at once.
  static constexpr std::size_t kHeldBytesMax = 4U << 20U;

  /// The intervals are those of the `Policy`.
  Relay(RelayId id, std::uint32_t ranks, Duration heartbeat_interval, Duration relay_interval)
      : id_(id),
        ranks_(ranks),
        heartbeat_interval_(heartbeat_interval),
        relay_interval_(relay_interval) {}

  /// It ignores what concerns a replica that is not attached.
  void attach(ReplicaId id);
  void detach(ReplicaId id);

  /// Notes a parcel on its way down.
  void expect(const Parcel& parcel);
  /// Takes what one rank has sent.
  void receive(Feedback feedback, Instant now);

  /// Returns what is to be sent up now. Call it after any of the others, and when it is `due`.
  std::optional<Feedback> flush(Instant now);
  Instant due() const { return std::min(beats_sent_ + relay_interval_, held_until_); }

 private:
  struct Replica {
    HeartbeatMerger heartbeats;
    std::uint64_t awaited_order = 0;  // it has yet to answer this one, of an attempt
    std::uint64_t order_id = 0;       // the newest that a rank has reported on
    std::vector<bool> has_reported;
    std::uint32_t ranks_reported = 0;
    std::vector<Report> held;
  };

  void hold(Replica& replica, Report report, Instant now);
  void await(Replica& replica, std::uint64_t order_id);
  bool can_merge(const std::vector<Report>& reports) const;

  RelayId id_;
  std::uint32_t ranks_;
  Duration heartbeat_interval_;
  Duration relay_interval_;
  std::map<ReplicaId, Replica> replicas_;
  std::size_t awaited_ = 0;  // replicas
  std::size_t held_bytes_ = 0;
  Instant held_until_ = kNever;  // while it holds any report
  bool is_urgent_ = false;
  bool has_passed_a_failure_ = false;  // in this attempt
  Instant beats_sent_;
};

}  // namespace monarch::quorum
