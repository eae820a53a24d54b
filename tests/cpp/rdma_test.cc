// One-sided transfers between a controller and a real proc.

#include <gtest/gtest.h>

#include <csignal>
#include <future>

#include "actor_types.h"
#include "monarch/mesh/meshes.h"
#include "monarch/rdma/service.h"
#include "monarch/wire/codec.h"
#include "samples.h"

namespace monarch::rdma {
namespace {

constexpr std::size_t kSeveralLoads = 40U << 20U;

Instant soon() { return Clock::now() + kTestTimeout; }
device::Span span_of(std::string& bytes) { return {bytes.data(), bytes.size(), {}}; }
Settings settings() { return {.liveness_timeout = kTestTimeout}; }

class Owner final : public Actor {
 public:
  explicit Owner(const Context& context) : service_(context.runtime, settings()) {}

  std::string handle(const Context& /*context*/, const std::string& method,
                     std::string_view /*argument*/) override {
    if (method == "die") std::raise(SIGKILL);
    return encode(service_.expose({span_of(bytes_)}));
  }

 private:
  std::string bytes_ = sample_bytes(kSeveralLoads, 0);
  Service service_;
};

[[maybe_unused]] const bool registered = [] {
  test_actor_types()["Owner"] = [](const Context& context, std::string_view) {
    return std::make_unique<Owner>(context);
  };
  return true;
}();

std::string refusal_of(const Ticket& ticket) {
  return ticket.wait({soon()}) ? std::string(ticket.reply().body.view()) : "it hangs";
}

class Transfers : public testing::Test {
 protected:
  Ticket start(bool writes, std::uint64_t offset = 0) {
    return service.transfer({{buffer, offset, span_of(bytes), writes}}, kTestTimeout, 0);
  }

  Controller controller{MONARCH_HOST_PROGRAM};
  ActorMesh owner = ProcMesh(controller.context(), "procs", {{"n"}, {1}}).spawn("owner", "Owner");
  std::string bytes = std::string(kSeveralLoads, '\0');
  Service service{controller.context().runtime, settings()};
  Handle buffer = decode<Handle>(owner.call("expose").get(soon()).at(0));
};

TEST_F(Transfers, WhatWasWrittenIsReadBack) {
  ASSERT_EQ(refusal_of(start(false)), "");
  EXPECT_TRUE(bytes == sample_bytes(kSeveralLoads, 0));
  bytes = sample_bytes(kSeveralLoads - 5, 1);
  ASSERT_EQ(refusal_of(start(true, 5)), "");
  bytes.assign(bytes.size(), '\0');
  ASSERT_EQ(refusal_of(start(false, 5)), "");
  EXPECT_TRUE(bytes == sample_bytes(kSeveralLoads - 5, 1));
}

TEST_F(Transfers, TheOwnerRefusesWhatIsOutsideOrDropped) {
  ++buffer.size;
  EXPECT_NE(refusal_of(start(true, 1)).find("outside the buffer"), std::string::npos);
  const Ticket racing = start(true);
  EXPECT_EQ(refusal_of(service.drop(buffer)), "");
  EXPECT_NE(refusal_of(racing), "it hangs");
  EXPECT_NE(refusal_of(start(false)).find("dropped"), std::string::npos);
}

TEST_F(Transfers, ADeadOwnerIsReported) {
  ASSERT_EQ(refusal_of(start(false)), "");
  owner.broadcast("die");
  ASSERT_TRUE(controller.next_failure(soon()));
  EXPECT_TRUE(refusal_of(start(false)).starts_with("the owner is gone"));
}

TEST_F(Transfers, ClosingEndsWhatIsUnderWayAndReleasesItsMemory) {
  const Ticket ticket = start(true);
  service.close();
  EXPECT_NE(refusal_of(ticket), "it hangs");
  EXPECT_EQ(service.state().completions.take().released.size(), 1);
}

TEST(Registry, NoTransferOvertakesAWriteThatIsPastItsDeadline) {
  CompletionQueue completions;
  Registry registry(completions);
  std::string bytes(8, 'x');
  const Range range{registry.add({span_of(bytes)}), 0, bytes.size()};
  const auto in_time = registry.announce_write(clock_reading() + kTestTimeout);
  registry.pin(range, true);

  auto late = registry.announce_write(clock_reading());
  auto next = std::async(std::launch::async, [&] { registry.pin(range, true); });
  EXPECT_EQ(next.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  late.reset();
  EXPECT_EQ(next.wait_for(kTestTimeout), std::future_status::ready);
}

}  // namespace
}  // namespace monarch::rdma
