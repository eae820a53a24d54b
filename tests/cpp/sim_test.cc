#include <gtest/gtest.h>

#include <cstdlib>

#include "monarch/sim/workload.h"

namespace monarch::sim {
namespace {

std::uint64_t setting(const char* name, std::uint64_t otherwise) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets any
  return value == nullptr ? otherwise : std::stoull(value);
}

Outcome run_seeds(std::uint64_t count, bool with_faults) {
  Outcome total;
  const std::uint64_t first = setting("MONARCH_SIM_FIRST_SEED", 0);
  for (std::uint64_t seed = first; seed < first + setting("MONARCH_SIM_SEEDS", count); ++seed) {
    const Outcome outcome = run_workload(seed, with_faults);
    if (!outcome.violations.empty()) {
      ADD_FAILURE() << outcome.violations.front()
                    << ". Replay it with MONARCH_SIM_SEEDS=1 MONARCH_SIM_FIRST_SEED=" << seed;
      break;
    }
    total.handled += outcome.handled;
    total.held_back += outcome.held_back;
    total.failed_calls += outcome.failed_calls;
    total.failures_reported += outcome.failures_reported;
    total.restarts += outcome.restarts;
  }
  return total;
}

TEST(Simulator, MessagesArriveOnceAndInOrderThroughFullMailboxes) {
  const Outcome total = run_seeds(100, false);
  EXPECT_GT(total.handled, 0U);
  EXPECT_GT(total.held_back, 0U);
}

TEST(Simulator, ThePromisesHoldUnderStopsKillsFreezesAndRestarts) {
  const Outcome total = run_seeds(500, true);
  EXPECT_GT(total.failed_calls, 0U);
  EXPECT_GT(total.failures_reported, 0U);
  EXPECT_GT(total.restarts, 0U);
}

TEST(Simulator, ASeedReplaysExactly) {
  EXPECT_EQ(run_workload(7, true).digest, run_workload(7, true).digest);
  EXPECT_NE(run_workload(7, true).digest, run_workload(8, true).digest);
}

}  // namespace
}  // namespace monarch::sim
