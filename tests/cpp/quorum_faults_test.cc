#include <gtest/gtest.h>

#include <algorithm>

#include "monarch/sim/training.h"

namespace monarch::quorum {
namespace {

using namespace std::chrono_literals;
using sim::Training;

Policy faults_policy(std::uint32_t replicas, std::uint32_t ranks, bool checkpoints) {
  return {.replicas = replicas,
          .ranks = ranks,
          .progress_timeout = 5s,
          .startup_timeout = 20s,
          .checkpoints = checkpoints,
          .checkpoint_every = 10};
}

testing::AssertionResult succeeded(const Training& run) {
  if (!run.violations.empty()) return testing::AssertionFailure() << run.violations.front();
  if (!run.end->text.empty()) return testing::AssertionFailure() << run.end->text;
  return testing::AssertionSuccess();
}

std::vector<std::uint32_t> evicted(const Training& run) {
  std::vector<std::uint32_t> indices;
  for (const Order& failure : run.failures) {
    if (failure.act == Act::evict) indices.push_back(failure.index);
  }
  return indices;
}

/// Runs it, with one call of `fault` at step 5.
void run_with_fault(Training& run, const std::function<void()>& fault) {
  bool is_done = false;
  run.run([&](std::uint64_t) {
    if (run.coordinator.step() == 5 && !std::exchange(is_done, true)) fault();
  });
}

TEST(Saving, AWriterThatHangsIsReportedAndStaysAMemberWhileAnotherSaves) {
  for (const Step total : {10, 30, 2000}) {
    Training run(total, faults_policy(3, 2, true), {total, 1, 4});
    run.save_times[2] = 48h;
    run.run();
    ASSERT_TRUE(succeeded(run)) << total;
    ASSERT_EQ(run.failures.size(), 1U);
    EXPECT_TRUE(run.failures[0].text.starts_with(
        "the checkpoint of step 10 was not saved: replica 2 made no progress with it for 20"));
    EXPECT_EQ(run.coordinator.finished().size(), 3U);
    EXPECT_EQ(run.orders_given[Act::save] > 10, total == 2000);
  }
}

TEST(Saving, AWriterThatAlwaysFailsIsNotAskedAgain) {
  for (const Step total : {10, 200}) {
    Training run(total, faults_policy(3, 2, true), {total, 1, 4});
    run.failing_savers = {2, 1};
    run.run();
    EXPECT_TRUE(succeeded(run));
    EXPECT_EQ(run.failures.size(), 2U);
    EXPECT_TRUE(evicted(run).empty());
  }
}

TEST(Saving, TheRunEndsIfEveryWriterHangsOrFails) {
  for (const std::uint32_t replicas : {1, 2, 8}) {
    for (const bool hangs : {false, true}) {
      Training run(0, faults_policy(replicas, 1, true), {30, 1, 4});
      for (std::uint32_t index = 0; index < replicas; ++index) {
        hangs ? void(run.save_times[index] = 48h) : void(run.failing_savers.insert(index));
      }
      run.run();
      ASSERT_TRUE(run.violations.empty()) << run.violations.front();
      EXPECT_EQ(run.end->text, "the last step, 30, could not be saved");
      EXPECT_EQ(run.coordinator.finished().size(), replicas);
      EXPECT_LT(run.timeline.now(), Instant(20 * 20s));
    }
  }
}

TEST(Saving, AWriteThatIsOnlySlowCountsAndThoseAfterItGetMoreTime) {
  Training run(0, faults_policy(1, 1, true), {5000, 1, 4});
  run.save_times[0] = 30s;
  run.run();
  EXPECT_TRUE(succeeded(run));
  EXPECT_EQ(run.failures.size(), 1U);
  EXPECT_GT(run.orders_given[Act::save], 3U);
}

TEST(Saving, AWriteThatMakesProgressMayTakeAnyTime) {
  for (const std::uint32_t replicas_per_relay : {0, 2}) {
    Training run(0, faults_policy(2, 2, true), {10, 1, 4});
    run.replicas_per_relay = replicas_per_relay;
    run.save_times[1] = 10min;
    run.saves_show_progress = true;
    run.run();
    EXPECT_TRUE(succeeded(run));
    EXPECT_TRUE(run.failures.empty());
  }
}

TEST(AfterTheLoop, AReplicaThatHangsIsEvictedOnceAnotherIsThrough) {
  for (const Step break_at : {kAllSteps, Step{7}}) {
    Training run(0, faults_policy(3, 2, false), {10, 1, 4});
    run.break_at = break_at;
    run.times_after_loop[1] = 48h;
    run.run();
    ASSERT_TRUE(succeeded(run));
    // After a `break` it is replaced, and its replacement hangs too.
    EXPECT_EQ(evicted(run), std::vector<std::uint32_t>(break_at == 7 ? 2 : 1, 1));
    EXPECT_EQ(run.failures.at(0).cause, Cause::stalled);
    EXPECT_GT(run.timeline.now(), Instant(20s));
  }
}

TEST(AfterTheLoop, WorkThatAllDoMayTakeLong) {
  Training run(0, faults_policy(2, 1, false), {10, 1, 4});
  run.times_after_loop = {{0, 10min}, {1, 10min}};
  run.run();
  EXPECT_TRUE(succeeded(run));
  EXPECT_TRUE(run.failures.empty());
}

TEST(BadLinks, OneEndOfABadLinkIsLeftOut) {
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    const auto replicas = static_cast<std::uint32_t>(2 + seed % 4);
    Policy policy = faults_policy(replicas, 1 + seed % 3, false);
    policy.startup_timeout = 10min;
    policy.max_restarts = seed % 2 == 0 ? 5 : 1000;
    Training run(seed, policy, {40, 1, 4});
    run_with_fault(run, [&] { run.cut_link(0, replicas - 1, seed % 5 == 0 ? 8s : 0s); });
    ASSERT_TRUE(succeeded(run)) << seed;
    const std::vector<std::uint32_t> indices = evicted(run);
    ASSERT_EQ(indices.size(), 1U) << seed;
    EXPECT_TRUE(indices[0] == 0 || indices[0] == replicas - 1) << seed;
    EXPECT_LE(run.failures.size(), 6U) << seed;
    EXPECT_EQ(run.coordinator.finished().size(), replicas - 1) << seed;
  }
}

TEST(BadLinks, AShortOutageCostsNoReplica) {
  Training run(0, faults_policy(3, 1, false), {40, 1, 4});
  run_with_fault(run, [&] {
    run.cut_link(0, 1, {});
    run.timeline.after(2s, [&] { run.mend_links(); });
  });
  EXPECT_TRUE(succeeded(run));
  EXPECT_FALSE(run.failures.empty());
  EXPECT_TRUE(evicted(run).empty());
}

TEST(BadLinks, AnEndIsTriedAgainEverMoreRarelyAndStaysOnceItsLinkIsWell) {
  Training run(0, faults_policy(2, 1, false), {5000, 1, 4});
  run_with_fault(run, [&] {
    run.cut_link(0, 1, {});
    run.timeline.after(50s, [&] { run.mend_links(); });
  });
  ASSERT_TRUE(succeeded(run));
  std::vector<Duration> hold_outs;
  for (const Order& failure : run.failures) {
    if (failure.act == Act::evict) hold_outs.push_back(failure.hold_out);
  }
  EXPECT_EQ(hold_outs, (std::vector<Duration>{20s, 40s}));
  EXPECT_EQ(run.coordinator.finished().size(), 2U);
}

TEST(BadLinks, AReplicaThatCannotReachItsSourceIsLeftOut) {
  Training run(0, faults_policy(2, 2, false), {40, 1, 4});
  run.cut_link(0, 1, {});
  run.run();
  ASSERT_TRUE(succeeded(run));
  EXPECT_EQ(evicted(run), std::vector<std::uint32_t>{1});
  EXPECT_EQ(run.orders_given[Act::fetch], 2U);
}

TEST(BadLinks, SeveralBadOnesAreLeftOutOneAfterTheOther) {
  Policy policy = faults_policy(5, 1, false);
  policy.startup_timeout = 10min;
  Training run(0, policy, {40, 1, 4});
  run_with_fault(run, [&] {
    run.cut_link(0, 1, {});
    run.cut_link(2, 3, {});
  });
  EXPECT_TRUE(succeeded(run));
  EXPECT_EQ(evicted(run).size(), 2U);
}

TEST(BadLinks, FailuresThatNameNoLinkEndTheRun) {
  Training run(0, faults_policy(3, 1, false), {40, 1, 4});
  run.run([&](std::uint64_t) {
    if (run.coordinator.step() >= 5) run.break_links();
  });
  EXPECT_TRUE(run.end->text.starts_with("the run failed 6 times")) << run.end->text;
  EXPECT_TRUE(evicted(run).empty());
}

}  // namespace
}  // namespace monarch::quorum
