#include <gtest/gtest.h>

#include <algorithm>

#include "monarch/quorum/coordinator.h"

namespace monarch::quorum {
namespace {

/// This is a run on demand whose replicas obey at once, apart from the orders to train.
class OnDemand {
 public:
  explicit OnDemand(bool tasks_restore)
      : coordinator({.replicas = 2, .on_demand = true, .tasks_restore = tasks_restore}) {
    advance();
  }

  /// Answers the orders to train, as though the attempt had left so many optimizer steps.
  void finish_attempt(Step steps, bool is_last) {
    ASSERT_FALSE(attempt.empty());
    for (const Order& order : std::exchange(attempt, {})) {
      const Report report{.order_id = order.order_id, .step = steps, .is_last = is_last};
      coordinator.report(order.replica, 0, report);
    }
    advance();
  }

  void submit(const Task& task) {
    coordinator.submit(task);
    advance();
  }

  void kill(std::initializer_list<std::uint32_t> indices) {
    for (const std::uint32_t index : indices) {
      coordinator.died(ids_[index]);
      std::erase_if(attempt, [&](const Order& order) { return order.index == index; });
    }
    advance();
  }

  std::ptrdiff_t count(Act act) const { return std::ranges::count(orders, act, &Order::act); }

  Coordinator coordinator;
  std::vector<Order> orders;
  std::vector<Order> attempt;

 private:
  void advance() {
    for (auto given = coordinator.advance({}); !given.empty(); given = coordinator.advance({})) {
      for (const Order& order : given) obey(order);
    }
  }

  void obey(const Order& order) {
    orders.push_back(order);
    if (order.act == Act::start) {
      ids_[order.index] = order.replica;
      coordinator.ready(order.replica, 0, {.total = 1000, .backlog_max = 8});
    } else if (order.act == Act::train) {
      attempt.push_back(order);
    } else if (order.order_id != 0) {
      coordinator.report(order.replica, 0, {.order_id = order.order_id, .step = order.step});
    }
  }

  std::map<std::uint32_t, ReplicaId> ids_;
};

TEST(Tasks, MembersWorkOnlyUntilATaskIsDone) {
  OnDemand run(false);
  EXPECT_EQ(run.count(Act::train), 0);
  run.submit({.number = 1});
  run.finish_attempt(1, false);
  run.finish_attempt(2, true);
  EXPECT_TRUE(run.attempt.empty());
  EXPECT_EQ(run.count(Act::train), 4);
  EXPECT_EQ(run.orders.back().act, Act::committed);
  EXPECT_EQ(run.orders.back().until, 2U);
}

TEST(Tasks, AReplacementJoinsWithoutAnyAndAnAttemptIsMadeAgain) {
  OnDemand run(false);
  run.kill({1});
  EXPECT_EQ(run.count(Act::train), 0);
  run.submit({.number = 1});
  ASSERT_EQ(run.attempt.size(), 2U);
  run.kill({0});
  run.finish_attempt(1, true);
  EXPECT_EQ(run.count(Act::retry), 1);
  EXPECT_EQ(run.coordinator.trained_steps(), 0U);
  run.finish_attempt(1, true);
  EXPECT_EQ(run.coordinator.trained_steps(), 1U);
  EXPECT_TRUE(run.attempt.empty());
}

TEST(Tasks, OneThatWasAnsweredEarlyDoesNotEndTheNext) {
  OnDemand run(false);
  run.submit({.number = 1});
  run.submit({.number = 2, .needs_audit = true});
  const auto audits = run.count(Act::audit);
  run.finish_attempt(0, true);
  EXPECT_EQ(run.count(Act::audit), audits + 2);
  ASSERT_EQ(run.attempt.size(), 2U);
  EXPECT_EQ(run.attempt[0].task, 2U);
}

TEST(Tasks, TheLossOfAllNamesTheOptimizersStepOrGivesTheLastTaskAgain) {
  for (const bool tasks_restore : {false, true}) {
    OnDemand run(tasks_restore);
    for (const std::uint64_t number : {1, 2, 3}) {
      run.submit({.number = number, .trained_steps = 7});
      run.finish_attempt(7, true);
    }
    run.kill({0, 1});
    if (tasks_restore) {
      ASSERT_FALSE(run.attempt.empty());
      EXPECT_EQ(run.attempt[0].task, 3U);
    } else {
      EXPECT_EQ(run.orders.back().text,
                "every replica was lost at step 7, and there is no checkpoint_dir");
    }
  }
}

}  // namespace
}  // namespace monarch::quorum
