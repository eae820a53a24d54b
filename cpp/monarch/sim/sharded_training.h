#pragma once

#include <map>
#include <optional>
#include <set>

#include "monarch/elastic/coordinator.h"
#include "monarch/sim/timeline.h"

namespace monarch::sim {

/// A `ShardedTraining` runs the real coordinator of one sharded copy, with hosts, stores and ranks
/// in simulated time. A "state" is a hash of the commands that were applied, in their order.
/// Deaths are reported late, as real ones are.
class ShardedTraining {
 public:
  ShardedTraining(std::uint64_t seed, const elastic::Settings& settings);

  /// Gives it so many commands. At each point between two events, it calls `inject_faults` with the
  /// number of points so far.
  void run(std::uint64_t commands, std::function<void(std::uint64_t)> inject_faults = {});

  void kill_rank() { are_ranks_alive_ = false; }
  void kill_store(elastic::HostIndex host);
  /// Without `returns_after`, the host is gone for good.
  void lose_host(elastic::HostIndex host, std::optional<Duration> returns_after);

  Timeline timeline;
  std::uint32_t hosts_min = 1;  // that a plan needs
  bool has_room = true;         // for snapshots
  std::set<elastic::Link> bad_links;

  std::string failure;
  std::vector<std::string> violations;
  std::vector<std::string> notes;
  std::vector<elastic::HostIndex> rank_hosts;
  std::map<elastic::Source, std::uint64_t> starts;
  std::uint64_t points = 0;
  Duration capture_time{};

 private:
  using PartKey = std::pair<elastic::SnapshotId, std::uint32_t>;
  struct Host {
    bool is_alive = true;
    bool has_store = false;
    elastic::Health reported = elastic::Health::unknown;
    std::uint64_t life = 0;                  // counts its stores
    std::map<PartKey, std::uint64_t> parts;  // each with its state
  };
  struct Taken {
    std::uint64_t commands = 0;
    std::size_t parts = 0;
  };

  bool settle();
  void obey(const elastic::Instruction& order);
  void start(const elastic::Instruction& order);
  void capture(const elastic::Instruction& order);
  void copy(const elastic::Instruction& order);
  /// Lets time pass, and returns false after telling the coordinator if the ranks die meanwhile.
  bool work(Duration duration);
  void pass(Duration duration);
  void report(elastic::HostIndex host, elastic::Health health);
  void report_later(elastic::HostIndex host, Duration delay, std::function<void()> action);
  void start_store(elastic::HostIndex host);
  void check_protection();

  elastic::Settings settings_;
  elastic::ElasticCoordinator coordinator_;
  std::function<void(std::uint64_t)> inject_faults_;
  std::vector<Host> hosts_;
  std::map<elastic::SnapshotId, Taken> taken_;
  bool are_ranks_alive_ = false;
  std::uint64_t state_ = 0;
  std::uint64_t applied_ = 0;    // commands, by the present ranks
  std::uint64_t completed_ = 0;  // commands, as the user has heard
  /// A snapshot from before so many commands lacks one that can no longer be repeated.
  std::uint64_t repeatable_from_ = 0;
};

}  // namespace monarch::sim
