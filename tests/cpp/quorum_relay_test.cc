#include <gtest/gtest.h>

#include "monarch/sim/training.h"

namespace monarch::quorum {
namespace {

using namespace std::chrono_literals;
using sim::Training;

Policy relayed_policy(std::uint32_t replicas, std::uint32_t ranks) {
  return {.replicas = replicas, .ranks = ranks, .progress_timeout = 2s};
}

TEST(Relays, MayFreezeAtEveryPointAndCostNoReplica) {
  const auto play = [](std::uint64_t point, Duration how_long, Training& run) {
    run.replicas_per_relay = 2;
    run.run([&](std::uint64_t event) {
      if (event == point) run.freeze_relay(point % 3, how_long);
    });
  };
  Training calm(1, relayed_policy(3, 2), {6, 1, 3});
  play(kAllSteps, {}, calm);
  ASSERT_EQ(calm.relays_lost, 0U);
  std::uint64_t lost = 0;
  for (std::uint64_t point = 0; point < calm.events; ++point) {
    // One that wakes just after its replacement passes on what is stale.
    for (const Duration how_long : {Duration(48h), Duration(1020ms)}) {
      Training run(1, relayed_policy(3, 2), {6, 1, 3});
      play(point, how_long, run);
      ASSERT_TRUE(run.violations.empty()) << run.violations.front() << " after event " << point;
      ASSERT_EQ(run.end->step, 6U);
      ASSERT_TRUE(run.failures.empty()) << run.failures[0].text << " after event " << point;
      lost += run.relays_lost;
    }
  }
  EXPECT_GT(lost, calm.events / 2);
}

TEST(Relays, EachSendsOneMessageInAStep) {
  const auto messages = [](Step steps) {
    Training run(0, {.replicas = 8, .ranks = 2}, {steps, 1, 3});
    run.replicas_per_relay = 4;
    run.run();
    EXPECT_TRUE(run.violations.empty());
    return run.messages_received;
  };
  EXPECT_EQ(messages(150) - messages(50), 100U * 2);
}

TEST(Relays, AFrozenRankIsFoundBehindOne) {
  Training run(0, relayed_policy(4, 2), {20, 1, 3});
  run.replicas_per_relay = 4;
  bool is_frozen = false;
  run.run([&](std::uint64_t) {
    if (run.coordinator.step() == 5 && !std::exchange(is_frozen, true)) run.freeze(2, 48h);
  });
  ASSERT_TRUE(run.violations.empty()) << run.violations.front();
  ASSERT_EQ(run.failures.size(), 1U);
  EXPECT_EQ(run.failures[0].index, 2U);
  EXPECT_LT(run.timeline.now(), Instant(5s));
}

Feedback from_rank(ReplicaId replica, std::uint32_t rank, Result result = Result::done) {
  const Report report{.order_id = 9,
                      .result = result,
                      .count = 1.0 + rank,
                      .records = std::to_string(rank),
                      .rank = rank};
  return {.reports = {{replica, report}}};
}

class TwoReplicasBehindARelay : public testing::Test {
 protected:
  TwoReplicasBehindARelay() {
    for (const ReplicaId id : {1, 2}) {
      relay.attach(id);
      relay.expect({.replica = id, .attempt_order = 9});
    }
  }

  std::vector<Feedback::Reported> passed_on(const Feedback& feedback, Instant now = {}) {
    relay.receive(feedback, now);
    return relay.flush(now).value_or(Feedback{}).reports;
  }

  Relay relay{1, 2, 1s, 4s};
};

TEST_F(TwoReplicasBehindARelay, AReplicasReportsBecomeOneInWhichEachCountsOnce) {
  for (const Feedback& each : {from_rank(1, 1), from_rank(1, 1), from_rank(1, 0), from_rank(2, 0)})
    EXPECT_TRUE(passed_on(each).empty());
  const auto reports = passed_on(from_rank(2, 1));
  ASSERT_EQ(reports.size(), 2U);
  EXPECT_EQ(reports[0].report.rank, kAllRanks);
  EXPECT_EQ(reports[0].report.count, 3);
  EXPECT_EQ(reports[0].report.records, "01");
}

TEST_F(TwoReplicasBehindARelay, NoReportWaitsForAFailureOrForLong) {
  EXPECT_EQ(passed_on(from_rank(1, 0, Result::failed)).size(), 1U);
  EXPECT_TRUE(passed_on(from_rank(1, 1, Result::failed)).empty());
  EXPECT_EQ(passed_on({}, Instant(1s)).size(), 1U);
  EXPECT_TRUE(passed_on(from_rank(2, 0), Instant(1s)).empty());
  relay.detach(2);
  EXPECT_TRUE(passed_on(from_rank(2, 1), Instant(1s)).empty());
}

}  // namespace
}  // namespace monarch::quorum
