#include <gtest/gtest.h>

#include "monarch/sim/sharded_training.h"

namespace monarch::elastic {
namespace {

using namespace std::chrono_literals;
using sim::ShardedTraining;
using Fault = std::function<void(ShardedTraining&)>;

constexpr std::uint64_t kCommands = 32;

Settings on_hosts(std::uint32_t hosts, std::uint32_t spares = 0) {
  return {.hosts = hosts + spares, .hosts_wanted = hosts, .max_restarts = 8};
}

/// Lists each fault that takes one proc or one host.
std::vector<Fault> single_faults(std::uint32_t hosts) {
  std::vector<Fault> faults{[](ShardedTraining& run) { run.kill_rank(); }};
  for (HostIndex host = 0; host < hosts; ++host) {
    faults.emplace_back([host](ShardedTraining& run) { run.kill_store(host); });
    if (hosts == 1) break;
    faults.emplace_back([host](ShardedTraining& run) { run.lose_host(host, 3s); });
    faults.emplace_back([host](ShardedTraining& run) { run.lose_host(host, std::nullopt); });
  }
  return faults;
}

std::uint64_t points_without_faults(const Settings& settings) {
  ShardedTraining run(0, settings);
  run.run(kCommands, [](std::uint64_t) {});
  return run.points;
}

testing::AssertionResult has_ended_well(const ShardedTraining& run) {
  if (!run.violations.empty()) return testing::AssertionFailure() << run.violations.front();
  if (!run.failure.empty()) return testing::AssertionFailure() << run.failure;
  return testing::AssertionSuccess();
}

TEST(OneShardedCopy, SurvivesAnyOneFaultAtEveryPoint) {
  for (const Settings& settings : {on_hosts(1), on_hosts(2), on_hosts(3), on_hosts(1, 1)}) {
    const std::uint64_t points = points_without_faults(settings);
    const std::vector<Fault> faults = single_faults(settings.hosts);
    for (std::uint64_t at = 0; at < points; ++at) {
      for (std::size_t kind = 0; kind < faults.size(); ++kind) {
        ShardedTraining run(at, settings);
        run.run(kCommands, [&](std::uint64_t point) {
          if (point == at) faults[kind](run);
        });
        ASSERT_TRUE(has_ended_well(run))
            << settings.hosts << " hosts, fault " << kind << " at " << at;
      }
    }
  }
}

TEST(OneShardedCopy, TwoFaultsAtOnceOrInARecoveryNeverGiveAWrongStateOrAHang) {
  Settings settings = on_hosts(4);
  const std::uint64_t points = points_without_faults(settings);
  const std::vector<Fault> faults = single_faults(settings.hosts);
  std::uint64_t failures = 0, from_checkpoints = 0;
  for (std::uint64_t seed = 0; seed < 24 * points; ++seed) {
    settings.has_checkpoints = seed % 2 == 0;
    ShardedTraining run(seed, settings);
    const std::uint64_t first = seed / 24,
                        second = first + (seed % 4 < 2 ? 0 : run.timeline.random(60));
    run.run(kCommands, [&](std::uint64_t point) {
      if (point == first) faults[run.timeline.random(faults.size())](run);
      if (point == second) faults[run.timeline.random(faults.size())](run);
    });
    ASSERT_EQ(run.violations, std::vector<std::string>{}) << "seed " << seed;
    ASSERT_TRUE(run.failure.empty() || (!settings.has_checkpoints &&
                                        run.failure.find("all its copies") != std::string::npos))
        << "seed " << seed << ": " << run.failure;
    failures += run.failure.empty() ? 0 : 1;
    from_checkpoints += run.starts[Source::checkpoint];
  }
  EXPECT_GT(failures, 0);
  EXPECT_GT(from_checkpoints, 0);
}

TEST(OneShardedCopy, SurvivesTwoHostsAtOnceThatHoldNoPartTogether) {
  const Settings settings = on_hosts(4);
  for (std::uint64_t at = 0, points = points_without_faults(settings); at < points; ++at) {
    ShardedTraining run(at, settings);
    run.run(kCommands, [&](std::uint64_t point) {
      if (point != at) return;
      run.lose_host(0, std::nullopt);
      run.lose_host(2, std::nullopt);
    });
    ASSERT_TRUE(has_ended_well(run)) << "at " << at;
  }
}

TEST(OneShardedCopy, ShrinksAndGrowsBackThroughSnapshotsOrElseThroughCheckpoints) {
  for (const bool has_room : {true, false}) {
    Settings settings = on_hosts(3);
    settings.has_checkpoints = !has_room;
    ShardedTraining run(1, settings);
    run.has_room = has_room;
    std::set<std::size_t> sizes;
    run.run(400, [&](std::uint64_t point) {
      if (point == 20) run.lose_host(1, 30s);
      sizes.insert(run.rank_hosts.size());
    });
    ASSERT_TRUE(has_ended_well(run));
    EXPECT_EQ(sizes, (std::set<std::size_t>{2, 3}));
    EXPECT_EQ(run.rank_hosts.size(), 3);
    EXPECT_EQ(run.starts[has_room ? Source::snapshot : Source::checkpoint], 2);
  }
}

TEST(OneShardedCopy, WaitsForAHostIfNothingFitsAndFailsIfNoneWillCome) {
  for (const bool returns : {true, false}) {
    ShardedTraining run(1, on_hosts(3));
    run.hosts_min = 3;
    run.run(kCommands, [&](std::uint64_t point) {
      if (point == 20) run.lose_host(1, returns ? std::optional<Duration>(5min) : std::nullopt);
    });
    const std::string lack = "no plan fits on the 2 of 3 hosts that are left";
    EXPECT_EQ(run.violations, std::vector<std::string>{});
    EXPECT_EQ(run.failure, returns ? "" : lack + ", and no other will come");
    EXPECT_EQ(run.notes,
              std::vector<std::string>(returns ? 1 : 0, lack + ", so the trainer waits for more"));
  }
}

TEST(OneShardedCopy, OneEndOfABadLinkIsLeftOutUntilThatHasHealed) {
  for (const std::uint32_t hosts : {2, 3, 4}) {
    ShardedTraining run(1, on_hosts(hosts));
    std::set<std::size_t> sizes;
    run.run(4000, [&](std::uint64_t point) {
      if (point == 20) run.bad_links = {{0, 1}};
      if (run.timeline.now() > Instant(5min)) run.bad_links = {};
      sizes.insert(run.rank_hosts.size());
    });
    ASSERT_TRUE(has_ended_well(run));
    EXPECT_EQ(sizes, (std::set<std::size_t>{hosts - 1, hosts}));
    EXPECT_EQ(run.rank_hosts.size(), hosts);
    // Copies go around the link, unless there is no other way.
    EXPECT_EQ(run.notes.size() == 1, hosts > 2);
  }
}

TEST(OneShardedCopy, ABadLinkThatNoPlanCanAvoidEndsTheRun) {
  ShardedTraining run(1, on_hosts(3));
  run.hosts_min = 3;
  run.run(kCommands, [&](std::uint64_t point) {
    if (point == 20) run.bad_links = {{0, 1}};
  });
  EXPECT_EQ(run.failure, "its procs were lost 9 times in a row");
}

TEST(OneShardedCopy, SnapshotsTakeTwoPercentOfTheTime) {
  ShardedTraining run(1, on_hosts(2));
  run.run(2000);
  const double share = in_seconds(run.capture_time) / in_seconds(run.timeline.now() - Instant{});
  EXPECT_GT(share, 0.015);
  EXPECT_LT(share, 0.021);
}

TEST(OneShardedCopy, RanksThatKeepDyingEndTheRun) {
  ShardedTraining run(1, on_hosts(2));
  run.run(kCommands, [&](std::uint64_t point) {
    if (point > 20) run.kill_rank();
  });
  EXPECT_EQ(run.failure, "its procs were lost 9 times in a row");
}

}  // namespace
}  // namespace monarch::elastic
