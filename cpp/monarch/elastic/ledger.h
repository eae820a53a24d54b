#pragma once

#include <deque>
#include <optional>
#include <utility>

#include "monarch/elastic/orders.h"

namespace monarch::elastic {

/// The `Ledger` knows which stores hold each part of each snapshot, and has every part copied to a
/// second host. It keeps an older snapshot until the newest is as safe, so it has two at most.
/// One thread.
class Ledger {
 public:
  /// A part that cannot be copied for `patience` counts with one copy. That must be long enough for
  /// a dead holder to be reported, or a snapshot that is lost could replace one that is not.
  explicit Ledger(Duration patience) : patience_(patience) {}

  /// Opens a snapshot with a part on each of these hosts. It counts only after `captured`.
  SnapshotId open(const std::vector<HostIndex>& hosts);
  void captured() { snapshots_.back().is_captured = true; }
  /// Drops the snapshot that is open, if there is one.
  void abandon();
  void drop_all();

  void lose(HostIndex host);
  /// `index` is that of the part.
  void copied(SnapshotId id, std::uint32_t index, HostIndex to, bool succeeded, Instant now);
  /// Drops what is of no use any more, apart from `in_use`, and orders the copies that are missing.
  /// `up` has the hosts whose stores work.
  void review(const std::vector<HostIndex>& up, SnapshotId in_use, Instant now);
  std::vector<Instruction> take_orders() { return std::exchange(orders_, {}); }

  bool is_empty() const { return snapshots_.empty(); }
  /// Returns the newest snapshot of which every part is held somewhere, or 0.
  SnapshotId newest() const;
  std::vector<std::vector<HostIndex>> holders(SnapshotId id) const;
  /// Returns the newest snapshot that needed no more copies at the last `review`, or 0.
  SnapshotId replicated() const { return replicated_; }

 private:
  struct Part {
    std::vector<HostIndex> holders;
    std::optional<HostIndex> copying_to;
    std::uint32_t failures = 0;
    Instant first_failure;
    Instant last_failure;
    bool is_excused = false;
  };
  struct Snapshot {
    SnapshotId id = 0;
    std::vector<Part> parts;
    bool is_captured = false;

    bool is_whole() const;
  };

  void drop_if(const auto& is_dropped);
  void order_copy(Snapshot& snapshot, std::uint32_t index, const std::vector<HostIndex>& up);

  Duration patience_;
  std::deque<Snapshot> snapshots_;  // the oldest first
  SnapshotId last_id_ = 0;
  SnapshotId replicated_ = 0;
  std::vector<Instruction> orders_;
};

}  // namespace monarch::elastic
