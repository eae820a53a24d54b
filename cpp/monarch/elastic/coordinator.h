#pragma once

#include <map>
#include <set>

#include "monarch/elastic/ledger.h"

namespace monarch::elastic {

/// `Settings` are the user's choices for a trainer with one sharded copy.
struct Settings {
  std::uint32_t hosts = 1;         // spares included
  std::uint32_t hosts_wanted = 1;  // that have ranks, if so many are up
  std::uint32_t max_restarts = 5;  // losses of the ranks with no finished command between them
  bool has_checkpoints = false;
  Duration patience = std::chrono::seconds(60);  // see `Ledger`
  double snapshot_share = 0.02;                  // of the time
};

/// The `ElasticCoordinator` decides when a trainer with one sharded copy takes a snapshot, on which
/// hosts its ranks run, and where they get their state after a loss. It has no clock and does no
/// I/O. One thread.
///
/// The ranks do one thing at a time: carry out what `next` returns, and answer it, until that is
/// `proceed`. Any of those orders, and the user's command, may instead end in `ranks_lost`.
class ElasticCoordinator {
 public:
  ElasticCoordinator(const Settings& settings, Instant now);

  Instruction next(Instant now);
  /// Call it after any event, also while the ranks work.
  std::vector<Instruction> take_background(Instant now);
  /// Tells whether ranks that make many steps by themselves should come back for `next`.
  bool wants_pause() const;

  // Events.
  void set_health(HostIndex host, Health health, Instant now);
  /// `cost` is how much the copy has delayed the training.
  void copied(SnapshotId id, std::uint32_t part, HostIndex to, bool succeeded, Duration cost,
              Instant now);
  /// A rank has failed, and all the others have been ended. If none has died, `bad_links` has the
  /// host of each rank that could not reach another, with the host of that one.
  void ranks_lost(Instant now, const std::vector<Link>& bad_links = {});
  /// The user's command has ended. A change that can be repeated only for now, or not at all, is
  /// not `is_repeatable`. Then `next` does not `proceed` while an older snapshot could be used.
  void completed(bool has_changed, bool is_repeatable);
  /// The user has asked for another strategy, which may fit where the last did not.
  void forget_plans() { unfit_.clear(); }

  // Answers.
  void started();
  /// No plan works on so many hosts. The ranks have been ended.
  void does_not_fit();
  void redone();
  void captured(Duration cost, Instant now);
  /// The ranks are well, but the state cannot be copied, as when there is no memory for it.
  void capture_failed(Instant now);
  void saved(bool succeeded, Instant now);

 private:
  enum class Phase : std::uint8_t { down, starting, restored, running };
  struct Host {
    Health health = Health::unknown;
    Instant since;
    /// Its bad links keep ranks off it for a time, which doubles. It still holds copies.
    bool is_left_out = false;
    std::uint32_t times_left_out = 0;
    Instant may_return_at;
  };

  void review(Instant now);
  std::vector<HostIndex> hosts_up() const;
  /// Returns the hosts for the largest plan that may fit, or none.
  std::vector<HostIndex> best_hosts() const;
  void leave_one_end_out(Instant now);
  bool awaits_host(Instant now) const;
  bool has_stores() const;
  bool may_grow() const;
  bool lacks_snapshot() const;
  Instruction recover(Instant now);
  Instruction protect(Instant now);
  Instruction start(std::vector<HostIndex> hosts, Source source);
  Instruction fail(const std::string& text);

  Settings settings_;
  Ledger ledger_;
  std::vector<Host> hosts_;
  std::vector<Instruction> notes_;
  std::string failure_;

  Phase phase_ = Phase::down;
  std::vector<HostIndex> rank_hosts_;
  std::set<std::size_t> unfit_;  // numbers of hosts
  SnapshotId restoring_ = 0;
  bool has_started_ = false;
  bool has_said_it_waits_ = false;
  std::uint32_t setbacks_ = 0;
  Instant restart_at_;
  std::uint32_t link_failures_ = 0;           // among those setbacks
  std::map<Link, std::uint32_t> complaints_;  // in those failures

  SnapshotId capturing_ = 0;
  bool has_lost_store_ = false;      // since that capture began
  SnapshotId of_present_state_ = 0;  // the snapshot since which nothing has changed
  SnapshotId oldest_valid_ = 1;      // those before it lack a change that may not be repeated later
  SnapshotId last_opened_ = 0;
  Instant snapshot_due_;
  bool cannot_capture_ = false;  // until `snapshot_due_`
  bool is_saved_ = false;        // nothing has changed since the order to `save`
  Instant save_not_before_;
};

}  // namespace monarch::elastic
