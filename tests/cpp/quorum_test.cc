#include <gtest/gtest.h>

#include <numeric>

#include "monarch/base/error.h"
#include "monarch/sim/training.h"

namespace monarch::quorum {
namespace {

using namespace std::chrono_literals;
using sim::Training;

TEST(Samples, EachIsTakenOnceAndAReplicasRanksHaveEquallyManyParts) {
  for (std::uint64_t batch = 1; batch < 40; ++batch) {
    for (std::uint64_t shape = 0; shape < 4 * 4 * 7; ++shape) {
      const std::uint64_t micro = 1 + shape % 4, ranks = 1 + shape / 4 % 4,
                          members = 1 + shape / 16;
      if (batch < ranks || (micro == 1 && batch % ranks != 0)) {
        EXPECT_THROW(sampling::Batching(batch, micro, ranks), Error);
        continue;
      }
      const sampling::Batching batching(batch, micro, ranks);
      std::uint64_t next = 5 * batch;
      for (std::uint64_t position = 0; position < members; ++position) {
        const sampling::Span share = batching.share(5, position, members);
        ASSERT_LT(share.count, batch / members + 2 * ranks);
        for (std::uint64_t rank = 0; rank < ranks; ++rank) {
          ASSERT_EQ(batching.parts(share, rank).size(), batching.parts(share, 0).size());
          for (const sampling::Span part : batching.parts(share, rank)) {
            ASSERT_TRUE(part.first == next && part.count > 0 && part.count <= micro);
            next += part.count;
          }
        }
      }
      ASSERT_EQ(next, 6 * batch);
    }
  }
}

std::vector<std::uint64_t> epoch_of(std::uint64_t size, std::uint64_t epoch, std::uint64_t seed) {
  std::vector<std::uint64_t> order(size);
  for (std::uint64_t n = 0; n < size; ++n)
    order[n] = sampling::shuffled(epoch * size + n, size, seed);
  return order;
}

TEST(Samples, EachEpochIsAPermutationAndEachOrderIsAsLikely) {
  for (const std::uint64_t size : {1, 2, 3, 4, 17, 64, 1000}) {
    std::vector<std::uint64_t> sorted(size);
    std::iota(sorted.begin(), sorted.end(), 0);
    EXPECT_TRUE(std::ranges::is_permutation(epoch_of(size, 3, 7), sorted));
  }
  std::map<std::vector<std::uint64_t>, int> seen;
  for (std::uint64_t epoch = 0; epoch < 12000; ++epoch) ++seen[epoch_of(4, epoch, 0)];
  EXPECT_EQ(seen.size(), 24U);
  for (const auto& [order, count] : seen) EXPECT_NEAR(count, 500, 100);
  EXPECT_NE(epoch_of(64, 0, 0), epoch_of(64, 0, 1));
}

Policy policy_of(std::uint32_t replicas, std::uint32_t ranks, bool checkpoints) {
  return {.replicas = replicas,
          .ranks = ranks,
          .progress_timeout = 1s,
          .startup_timeout = 3s,
          .max_restarts = 1000,
          .checkpoints = checkpoints,
          .checkpoint_every = 2};
}

testing::AssertionResult ended_at(const Training& run, Step step) {
  if (!run.violations.empty()) return testing::AssertionFailure() << run.violations.front();
  if (!run.end->text.empty()) return testing::AssertionFailure() << run.end->text;
  if (run.end->step != step) return testing::AssertionFailure() << "at " << run.end->step;
  return testing::AssertionSuccess();
}

class Victims : public testing::TestWithParam<std::uint32_t> {};
INSTANTIATE_TEST_SUITE_P(Quorum, Victims, testing::Range(1U, 8U));

// Replica 1 also dies early in each run, so that the points include those of healing.
TEST_P(Victims, MayDieAtEveryPointAndEachSampleStillCountsOnce) {
  const auto play = [](std::uint64_t point, Training& run) {
    bool has_killed = false;
    run.run([&](std::uint64_t event) {
      if (run.coordinator.step() == 1 && !std::exchange(has_killed, true)) run.kill(1);
      for (std::uint32_t index = 0; index < 3 && event == point; ++index) {
        if ((GetParam() >> index & 1) != 0) run.kill(index);
      }
    });
  };
  Training calm(1, policy_of(3, 2, true), {10, 1, 3});
  play(kAllSteps, calm);
  ASSERT_TRUE(ended_at(calm, 10));
  ASSERT_GT(calm.orders_given[Act::replay], 0U);
  for (std::uint64_t point = 0; point < calm.events; ++point) {
    Training run(1, policy_of(3, 2, true), {10, 1, 3});
    play(point, run);
    ASSERT_TRUE(run.violations.empty()) << run.violations.front() << " after event " << point;
    if (run.end->text.ends_with("before the first checkpoint")) continue;
    ASSERT_TRUE(ended_at(run, 10)) << " after event " << point;
  }
}

TEST(Quorum, AgreesThroughStormsOfFaults) {
  std::map<std::string, std::uint64_t> seen;
  for (std::uint64_t seed = 0; seed < 1000; ++seed) {
    const RunParameters parameters{30, 1 + seed % 5 / 3 * (seed % 7), 2 + seed % 4};
    Training run(seed, policy_of(2 + seed % 4, 1 + seed % 3, seed % 11 != 0), parameters);
    if (seed % 13 == 0) run.break_at = 20;
    run.replicas_per_relay = seed / 4 % 3;
    int faults = 0;
    run.run([&](std::uint64_t) {
      if (run.timeline.random(150) != 0 || ++faults > 20) return;
      const auto index = static_cast<std::uint32_t>(run.timeline.random(5));
      const std::uint64_t fault = run.timeline.random(10);
      if (fault < 6) run.kill(index);
      if (fault == 5) run.kill(index + 1);
      if (fault == 6) run.freeze(index, run.timeline.jitter(20s));
      if (fault == 7) run.break_links();
      if (fault == 8) run.coordinator.resize(1 + index);
      if (fault > 6 && run.replicas_per_relay > 0) run.freeze_relay(index, run.timeline.jitter(2s));
      if (fault == 9 && seed % 17 == 0) run.coordinator.stop();
    });
    ASSERT_TRUE(run.violations.empty()) << run.violations.front() << " with seed " << seed;
    const bool is_lost = run.end->text.starts_with("every replica was lost");
    ASSERT_TRUE(is_lost || run.end->text.empty()) << run.end->text << " with seed " << seed;
    ASSERT_TRUE(is_lost || seed % 13 == 0 || seed % 17 == 0 || ended_at(run, 30)) << seed;
    ASSERT_LE(run.backlog_most, parameters.backlog_max) << seed;
    seen["finished"] += is_lost ? 0 : 1;
    seen["total losses"] += run.total_losses;
    seen["lost relays"] += run.relays_lost;
    seen["evictions"] += run.orders_given[Act::evict];
    seen["dismissals"] += run.orders_given[Act::dismiss];
    seen["broken links"] += run.orders_given[Act::note];
  }
  EXPECT_GT(seen["finished"], 700U);
  for (const auto& [what, count] : seen) EXPECT_GT(count, 20U) << what;
}

/// Runs it, with one call of `fault` at step 5.
void run_with(Training& run, const std::function<void()>& fault) {
  bool is_done = false;
  run.run([&](std::uint64_t) {
    if (run.coordinator.step() == 5 && !std::exchange(is_done, true)) fault();
  });
}

TEST(Quorum, TheClockRunsOnlyWhileAnotherReplicaWaits) {
  for (const std::uint32_t frozen : {1, 3}) {
    Training run(0, policy_of(3, 1, false), {20, 1, 4});
    run_with(run, [&] {
      for (std::uint32_t index = 0; index < frozen; ++index) run.freeze(index, 1min);
    });
    EXPECT_TRUE(ended_at(run, 20));
    EXPECT_EQ(run.orders_given[Act::evict], frozen == 1 ? 1U : 0U);
    EXPECT_EQ(run.timeline.now() < Instant(3s), frozen == 1);
  }
}

TEST(Quorum, SurvivorsWaitForAJoinerThatGainsNothing) {
  Training run(0, policy_of(3, 1, false), {200, 1, 1000});
  run.fetch_time = 60ms;
  run_with(run, [&] { run.kill(0); });
  EXPECT_TRUE(ended_at(run, 200));
  EXPECT_LT(run.backlog_most, 20U);
  EXPECT_GT(run.orders_given[Act::committed], 3U * 170);
}

TEST(Quorum, AMinorityThatDiffersIsHealedAndATieEndsTheRun) {
  Training three(0, policy_of(3, 2, false), {40, 1, 4});
  run_with(three, [&] { three.corrupt(0); });
  EXPECT_TRUE(ended_at(three, 40));
  EXPECT_EQ(three.orders_given[Act::evict], 1U);
  Training two(0, policy_of(2, 1, false), {6, 1, 4});
  run_with(two, [&] { two.corrupt(0); });
  EXPECT_TRUE(two.end->text.starts_with("the replicas' states differ at step"));
}

TEST(Quorum, AStepThatIsNotFiniteTwiceEndsTheRunOrIsSkipped) {
  for (const bool skip : {false, true}) {
    Policy policy = policy_of(3, 2, false);
    policy.skip_non_finite = skip;
    Training run(0, policy, {20, 1, 64});
    run.non_finite_sample = 7 * Training::kGlobalBatch;
    run_with(run, [&] { run.kill(2); });
    EXPECT_TRUE(run.violations.empty());
    EXPECT_EQ(run.end->step, skip ? 20U : 7U);
    EXPECT_EQ(run.end->text.starts_with("the gradients of step 7 were not finite twice"), !skip);
  }
}

TEST(Quorum, OnlyFailuresWithoutProgressUseUpTheRestarts) {
  Policy policy = policy_of(3, 1, true);
  policy.max_restarts = 2;
  Training survives(0, policy, {200, 1, 4});
  Step last = 0;
  survives.run([&](std::uint64_t) {
    if (survives.coordinator.step() >= last + 15) survives.kill((last += 15) / 15 % 3);
  });
  EXPECT_TRUE(ended_at(survives, 200));
  EXPECT_GT(survives.orders_given[Act::start], 12U);

  Training fails(0, policy, {200, 1, 4});
  std::uint64_t tries = 0;
  fails.run([&](std::uint64_t) {
    const std::uint64_t before = std::exchange(tries, fails.orders_given[Act::train]);
    if (tries > before && fails.coordinator.step() == 9)
      fails.kill(fails.orders_given[Act::start] % 3);
  });
  EXPECT_EQ(fails.end->text, "the run failed 3 times without getting past step 9");
}

}  // namespace
}  // namespace monarch::quorum
