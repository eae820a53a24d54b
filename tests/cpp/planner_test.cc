#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "monarch/base/error.h"
#include "monarch/planner/batch_partition.h"
#include "monarch/planner/search.h"
#include "monarch/planner/stragglers.h"
#include "monarch/planner/tables.h"

namespace monarch::planner {
namespace {

/// A block for each of `flops`, with a weight of 1 MB and Adam's state.
Problem chain(const std::vector<double>& flops, std::uint32_t devices, double memory = 1e12) {
  Problem problem{{std::vector(devices, Device{0, memory, 1e9, 1e11, 1e-9}), {0, 1e10}, {0, 1e10}}};
  problem.rows = 32;
  Profile& profile = problem.profiles[{1, 1}];
  for (const double each : flops) {
    profile.weights.push_back(
        {Storage::block, {std::uint32_t(profile.blocks.size())}, 1e6, true, 2});
    profile.blocks.push_back({{1, each}, {1, 2 * each}, 1e6, 9e5, 0, 1e3, 1e3});
  }
  return problem;
}

TEST(Planner, CutsAreAsGoodAsTheBestOfAllCuts) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  for (int round = 0; round < 30; ++round) {
    std::vector<double> flops(9);
    for (double& each : flops) each = 1e7 * double(1 + random() % 20);
    Problem problem = chain(flops, 3);
    problem.constraints = {.pipeline = 3, .micro_batches = 8, .interleave = 1};
    problem.cluster.devices[random() % 3].flops /= 2;
    const auto barrier = std::uint32_t(1 + random() % 8);
    problem.profiles[{1, 1}].blocks[barrier].can_begin_stage = false;
    const Placement placement(problem.cluster, {1, 1, 1, 3}, problem.rows);
    CostModel model(problem, placement);
    model.set_schedule(8, 1);
    const auto slowest = [&](std::uint32_t one, std::uint32_t other) {
      return std::max({model.stage(0, 0, one).seconds.total(),
                       model.stage(1, one, other).seconds.total(),
                       model.stage(2, other, 9).seconds.total()});
    };
    double best = 1e9;
    for (std::uint32_t one = 1; one < 8; ++one) {
      for (std::uint32_t other = one + 1; other < 9; ++other)
        best = one == barrier || other == barrier ? best : std::min(best, slowest(one, other));
    }
    const std::vector<StageCost> stages = search(problem).at(0).stages;
    EXPECT_NE(stages[1].blocks[0], barrier);
    EXPECT_NE(stages[2].blocks[0], barrier);
    EXPECT_LE(slowest(stages[1].blocks[0], stages[2].blocks[0]), 1.1 * best) << round;
  }
}

TEST(Planner, RecomputesTheCheapestBlocksAndNoMoreThanItMust) {
  Problem problem = chain({4e7, 1e7, 3e7, 2e7, 5e7}, 1);
  problem.constraints.micro_batches = 1;
  problem.cluster.devices[0].memory_bytes = search(problem).at(0).fullest().memory.total() - 4e7;
  const Candidate found = search(problem).at(0);
  ASSERT_TRUE(found.fits());
  std::vector<bool> recomputed;
  for (const Choice each : found.stages[0].choices)
    recomputed.push_back(each.recompute == Recompute::all);
  EXPECT_EQ(recomputed, std::vector({false, true, false, true, false}));
}

TEST(Planner, ListsEachGridOnceAndSaysWhatIsMissing) {
  const Problem problem = chain(std::vector(8, 1e7), 4, 4e6);
  const std::vector<Candidate> all = search(problem);
  EXPECT_EQ(all.size(), 6);
  EXPECT_FALSE(all[0].fits());
  EXPECT_NE(what_is_missing(problem, all[0]).find("takes 8 such procs"), std::string::npos);
  EXPECT_THROW(search(Problem()), Error);
}

TEST(Planner, CountsTheBytesOfARing) {
  Problem problem = chain({1e7, 1e7}, 4);
  problem.constraints = {.data = 4};
  EXPECT_DOUBLE_EQ(search(problem).at(0).sent_bytes, 4 * 2 * 0.75 * 2e6);
  problem.constraints = {.shard = 4, .micro_batches = 2, .reshard = true};
  EXPECT_DOUBLE_EQ(search(problem).at(0).sent_bytes, 4 * 2 * 3 * 0.75 * 2e6);
}

TEST(Planner, RecomputesCheapOperatorsBeforeWholeBlocks) {
  Problem problem = chain(std::vector(4, 1e7), 1);
  for (Block& block : problem.profiles[{1, 1}].blocks) block.selective_bytes = 5e5;
  problem.constraints.micro_batches = 1;
  const double whole = search(problem).at(0).fullest().memory.total();
  const auto recomputed = [&](double lacking, Recompute kind) {
    problem.cluster.devices[0].memory_bytes = whole - lacking;
    return std::ranges::count(search(problem).at(0).stages[0].choices, kind, &Choice::recompute);
  };
  EXPECT_EQ(recomputed(2e7, Recompute::selective), 2);
  EXPECT_EQ(recomputed(2e7, Recompute::all), 0);
  EXPECT_GT(recomputed(6e7, Recompute::all), 0);
}

TEST(Planner, GathersInTheNarrowTypeAndReducesInTheWideOne) {
  Problem problem = chain({1e7, 1e7}, 4);
  for (Weight& weight : problem.profiles[{1, 1}].weights) weight.gathered_share = 0.5;
  problem.constraints = {.shard = 4, .micro_batches = 1, .reshard = true};
  EXPECT_DOUBLE_EQ(search(problem).at(0).sent_bytes, 4 * 0.75 * (2 * 1e6 + 2e6));
}

TEST(Planner, SendsTokensWhereExpertsAreLargerThanThey) {
  Problem problem = chain({1e7, 1e7}, 4);
  problem.experts = 8;
  problem.constraints.pipeline = 1;
  Profile& profile = problem.profiles[{1, 1}];
  for (Weight& weight : profile.weights) weight.is_expert = true;
  for (const double routed_bytes : {1e2, 1e7}) {
    for (Block& block : profile.blocks) block.routed_bytes = routed_bytes;
    EXPECT_EQ(search(problem).at(0).grid.expert, routed_bytes < 1e6 ? 4 : 1);
  }
}

TEST(Planner, InterleavesAPipelineThatWouldIdle) {
  Problem problem = chain(std::vector(16, 1e8), 4);
  problem.constraints = {.pipeline = 4, .micro_batches = 4};
  const Candidate found = search(problem).at(0);
  EXPECT_EQ(found.interleave, 4);
  EXPECT_EQ(found.stages[1].blocks, std::vector<std::uint32_t>({1, 5, 9, 13}));
  EXPECT_NEAR(found.seconds.total() / found.seconds.compute, 1 + 3.0 / 16, 0.01);
}

TEST(Schedules, EndWithoutADeadlockAndIdleNoMoreThanTheyMust) {
  for (std::uint32_t stages = 1; stages <= 8; ++stages) {
    for (std::uint32_t chunks = 1; chunks <= 4; ++chunks) {
      for (std::uint32_t count = 1; count <= 30; ++count) {
        const Pipeline pipeline{stages, chunks, count};
        const std::uint64_t ticks = timeline(pipeline)[0].back() + 2;
        if (count % stages == 0) {
          EXPECT_EQ(ticks, 3 * (count * chunks + stages - 1));
        }
        int waiting = 0;
        int most = 0;
        for (const Action& action : schedule(pipeline, 0))
          most = std::max(most, waiting += action.is_forward ? 1 : -1);
        EXPECT_EQ(most, passes_in_flight(pipeline, 0));
      }
    }
  }
}

TEST(Planner, SmallTablesStayWholeAndAreSpread) {
  std::vector<Weight> weights{{Storage::block, {0}, 1}};
  for (const double bytes : {1000, 10, 90, 80}) weights.push_back({Storage::table, {0}, bytes});
  const std::vector<std::optional<std::uint32_t>> expected{{}, {}, 1, 0, 1};
  EXPECT_EQ(place_tables(weights, 2), expected);
}

TEST(BatchPartition, EveryRowIsTakenOnceAndAllRanksGetEquallyManyParts) {
  const std::vector<std::uint32_t> planned{6, 0, 3, 6};
  for (std::uint32_t rows = 1; rows < 70; ++rows) {
    for (const std::uint32_t least : {1U, 2U}) {
      std::uint32_t next = 0;
      for (std::uint32_t rank = 0; rank < planned.size(); ++rank) {
        const auto parts = partition_batch(rows, planned, 2, least, rank);
        EXPECT_EQ(parts.size(), partition_batch(rows, planned, 2, least, 0).size());
        for (const auto& [first, size] : parts) {
          if (size == 0) continue;
          EXPECT_EQ(first, std::exchange(next, next + size));
          EXPECT_TRUE(size >= std::min(least, rows) && size <= 3 && planned[rank] > 0);
        }
      }
      EXPECT_EQ(next, rows);
    }
  }
}

TEST(Stragglers, OnlyALastingChangeOfOneRankCounts) {
  StragglerWatch watch;
  const auto steps_until_noticed = [&](const std::vector<double>& busy_s, int most) {
    for (int step = 1; step <= most; ++step) {
      if (const auto factors = watch.observe(busy_s, 10)) return std::pair(step, factors->back());
    }
    return std::pair(0, 1.0);
  };
  EXPECT_EQ(steps_until_noticed({1, 2, 1}, 20).first, 0);
  EXPECT_EQ(steps_until_noticed({3, 6, 3}, 20).first, 0);  // longer batches
  EXPECT_EQ(steps_until_noticed({1, 2, 4}, 7).first, 0);
  EXPECT_EQ(steps_until_noticed({1, 2, 1}, 1).first, 0);
  EXPECT_EQ(steps_until_noticed({1, 2, 4}, 20), std::pair(8, 4.0));
  EXPECT_EQ(steps_until_noticed({1, 2, 4}, 20).first, 0);
  EXPECT_EQ(steps_until_noticed({1, 2, 1}, 20), std::pair(8, 0.25));
}

}  // namespace
}  // namespace monarch::planner
