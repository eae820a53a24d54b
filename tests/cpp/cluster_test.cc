#include "monarch/sim/cluster.h"

#include <gtest/gtest.h>

#include <random>

#include "monarch/sim/echo.h"
#include "monarch/sim/storm.h"
#include "samples.h"

namespace monarch {
namespace {

using namespace std::chrono_literals;
using cluster::ResumableLink;

TEST(Ranges, BehaveAsSetsDo) {
  std::mt19937 random(1);
  const auto invent = [&] {
    std::pair<Ranges, std::set<std::uint32_t>> both;
    for (auto spans = random() % 5; spans > 0; --spans) {
      const std::uint32_t begin = random() % 30;
      const std::uint32_t end = begin + (random() % 6);
      both.first.add(begin, end);
      for (auto i = begin; i < end; ++i) both.second.insert(i);
    }
    return both;
  };
  for (int round = 0; round < 1000; ++round) {
    const auto [a, a_set] = invent();
    const auto [b, b_set] = invent();
    ASSERT_EQ(a.count(), a_set.size());
    for (std::uint32_t i = 0; i < 40; ++i) {
      ASSERT_EQ(a.within(b).contains(i), a_set.contains(i) && b_set.contains(i));
      ASSERT_EQ(a.without(b).contains(i), a_set.contains(i) && !b_set.contains(i));
    }
  }
}

TEST(Members, NameExactlyTheHostsOfAnyView) {
  for (const Index host_step : {1, 3}) {
    const Shape whole(Extent({"hosts", "gpus"}, {6, 4}));
    const Members all{.view = whole, .per_host = 4, .hosts = {5, {6}, {host_step}}};
    for (const Shape& view : {whole, whole.at("gpus", 3), whole.select("hosts", 1, 6, 2),
                              whole.flatten("n").select("n", 3, 24, 5), whole.at("hosts", 2)}) {
      const Members members = all.with_view(view);
      Ranges hosts;
      for (Index i = 0; i < members.count(); ++i) {
        const Ranges own = Ranges::only(index_of(members.at(i).proc.host));
        hosts.add(own);
        EXPECT_TRUE(members.on(own).contains(i));
      }
      EXPECT_EQ(members.host_indices(), hosts);
    }
  }
}

std::string next_frame(ResumableLink& link) {
  std::string bytes;
  link.write_next([&](std::string_view piece) { bytes += piece; });
  return bytes;
}

TEST(HostLinks, ItemsArriveOnceAndWholeThroughResetsAtAnyByte) {
  std::mt19937 random(2);
  ResumableLink sender;
  ResumableLink receiver;
  std::multiset<std::string> expected;
  for (std::size_t i = 0; i < 60; ++i) {
    const std::string head = sample_bytes(random() % 100'000, i);
    const std::string body = sample_bytes(i % 3 == 0 ? 0 : random() % 200'000, i + 1);
    sender.send({head, Buffer::copy_of(body)}, i % 4);
    expected.insert(text(head, "|", body));
  }
  std::multiset<std::string> arrived;
  for (std::string frame; !(frame = next_frame(sender)).empty();) {
    const bool reset = random() % 3 == 0;
    if (reset) frame.resize(random() % frame.size());
    for (const auto& [head, body] : receiver.read(frame, Buffer::allocate)) {
      arrived.insert(text(head, "|", body.view()));
    }
    if (!reset) continue;
    sender.resume(receiver.received());
    receiver.resume(0);
  }
  EXPECT_TRUE(arrived == expected);
  receiver.beat({});
  sender.read(next_frame(receiver), Buffer::allocate);
  EXPECT_TRUE(sender.idle());
}

TEST(HostLinks, BeatsAndOtherStreamsPassALargeItem) {
  ResumableLink sender;
  ResumableLink receiver;
  sender.send({"large", Buffer::copy_of(sample_bytes(100 * ResumableLink::kFrameBytes, 0))}, 1);
  receiver.read(next_frame(sender), Buffer::allocate);
  sender.send({"medium", Buffer::copy_of("body")}, 2);
  sender.send({"small", {}}, 0);
  sender.beat(7s);
  EXPECT_TRUE(receiver.read(next_frame(sender), Buffer::allocate).empty());
  EXPECT_EQ(receiver.take_age(), 7s);
  EXPECT_EQ(receiver.read(next_frame(sender), Buffer::allocate).at(0).head, "small");
  EXPECT_EQ(receiver.read(next_frame(sender), Buffer::allocate).at(0).head, "medium");
}

// 600 hosts make a tree of four levels. Machines 1 to 4 are one path down it.
class Liveness : public testing::Test, public sim::Cluster::Program {
 protected:
  static constexpr Duration kTimeout = sim::Cluster::kLivenessTimeout;

  void SetUp() override {
    environment.start_controller();
    environment.attach(600);
    run(2s);
  }
  void run(Duration duration) {
    environment.time.run_until(duration, [] { return false; });
  }
  const Ranges& dead() const { return environment.membership().dead(); }
  void started(sim::Proc& /*proc*/) override {}
  void signalled(sim::Proc& /*proc*/, Signal /*signal*/) override {}

  sim::Cluster environment{0, {}, *this};
};

TEST_F(Liveness, ASubtreeThatIsCutOffLeavesAndThenIsReportedWithinTheTimeOut) {
  const Ranges cut(1, 76);
  const Instant start = environment.time.now();
  environment.partition(cut, 2 * kTimeout);
  ASSERT_TRUE(environment.time.run_until(kTimeout, [&] { return !dead().empty(); }));
  for (std::size_t machine = 1; machine < 76; ++machine)
    EXPECT_TRUE(environment.gateways(machine)[0]->departure);
  run(start + kTimeout - environment.time.now());
  EXPECT_EQ(dead(), cut);
  run(2 * kTimeout);
  EXPECT_EQ(dead(), cut);
}

TEST_F(Liveness, TheHostsBelowSilentForwardersLiveOn) {
  environment.partition({1, 4}, 2 * kTimeout);
  run(kTimeout);
  EXPECT_EQ(dead(), Ranges(1, 4));
  run(2 * kTimeout);
  EXPECT_EQ(dead(), Ranges(1, 4));
}

TEST_F(Liveness, AnOutageOfHalfTheTimeOutIsSurvived) {
  environment.partition(Ranges::only(0), kTimeout / 2);
  run(kTimeout);
  environment.pause(1, kTimeout / 2);
  run(2 * kTimeout);
  EXPECT_TRUE(dead().empty());
}

TEST_F(Liveness, AClosedPortIsNoProofOfDeath) {
  environment.crash(2);
  run(kTimeout / 2);
  EXPECT_TRUE(dead().empty());
  run(kTimeout / 2);
  EXPECT_EQ(dead(), Ranges::only(2));
}

TEST_F(Liveness, AHostThatWakesAfterItWasDeclaredDeadLeaves) {
  environment.pause(2, 2 * kTimeout);
  run(3 * kTimeout);
  EXPECT_EQ(dead(), Ranges::only(2));
  EXPECT_TRUE(environment.gateways(2)[0]->departure);
}

TEST(CastTrees, EverySurvivorGetsEveryCastOnceAndInOrder) {
  const sim::StormDamage damage = sim::cast_through_a_storm(1, 200);
  EXPECT_EQ(damage.hosts_lost, damage.hosts_struck);
  EXPECT_EQ(damage.survivors, 8 * (200 - damage.hosts_lost));
  EXPECT_EQ(damage.out_of_step, 0);
}

TEST(CastTrees, TheControllersWorkDoesNotGrowWithTheMesh) {
  for (const std::uint32_t hosts : {8, 64, 1024}) {
    const sim::CallCost cost = sim::measure_mesh_wide_call(hosts, 5us);
    EXPECT_EQ(cost.replies, 8 * hosts);
    EXPECT_EQ(cost.reply_messages, 1);
    EXPECT_EQ(cost.controller_messages, 1);
    EXPECT_EQ(cost.gateway_messages, cluster::MembershipLog::kFanout);
    EXPECT_LE(cost.links_max, cluster::MembershipLog::kFanout + 1);
  }
}

}  // namespace
}  // namespace monarch
