// Groups whose ranks are threads of this process, so that the sanitizers see all of them.

#include <gtest/gtest.h>

#include <future>

#include "monarch/collective/group.h"
#include "samples.h"

namespace monarch::collective {
namespace {

using namespace std::chrono_literals;
using Floats = std::vector<float>;
using Hosts = std::vector<std::string>;

constexpr std::size_t kManyFrames = 300'001;

Bytes bytes_of(Floats& floats) {
  return {reinterpret_cast<char*>(floats.data()), floats.size() * sizeof(float)};
}

Request request(Verb verb, std::vector<Bytes> inputs, std::vector<Bytes> outputs, int root = 0) {
  return {verb, {"float32", sizeof(float)}, std::move(inputs), std::move(outputs), root};
}

std::string finish(Group& group, const Group::Handle& operation) {
  group.wait(operation);
  return operation->error;
}

std::string add(Group& group, Floats& floats) {
  return finish(group, group.start(request(Verb::all_reduce, {}, {bytes_of(floats)}), true));
}

class Groups : public testing::TestWithParam<Hosts> {
 protected:
  Groups() {
    const bulk::Network network{{std::string(32, 'k'), "print", "the test"}};
    std::vector<Member> members;
    for (int rank = 0; rank < size; ++rank) {
      Group& group = groups.emplace_back(rank, size, kTestTimeout);
      members.push_back({GetParam()[rank], "a thread", group.local_address(),
                         group.listen("127.0.0.1", network)});
    }
    for (Group& group : groups) group.join(members, network);
  }

  void on_every_rank(const std::function<void(Group&, int)>& action) {
    std::vector<std::future<void>> running;
    running.reserve(size);
    for (int rank = 0; rank < size; ++rank)
      running.push_back(std::async(std::launch::async, action, std::ref(groups[rank]), rank));
    for (auto& each : running) each.get();
  }

  const int size = static_cast<int>(GetParam().size());
  std::deque<Group> groups;
};

INSTANTIATE_TEST_SUITE_P(Topologies, Groups,
                         testing::Values(Hosts{"a", "a", "a"}, Hosts{"a", "b", "c"},
                                         Hosts{"a", "b", "a", "b", "a"}));

TEST_P(Groups, QueuedCollectivesRunInOrderWhileSendsPassThem) {
  on_every_rank([&](Group& group, int rank) {
    const int before = (rank + size - 1) % size;
    Floats own(kManyFrames, static_cast<float>(rank));
    Floats operation(kManyFrames);
    Floats all(kManyFrames * size);
    Floats total(kManyFrames);
    const std::vector started{
        group.start(request(Verb::receive, {}, {bytes_of(operation)}, before)),
        group.start(request(Verb::all_gather, {bytes_of(own)}, {bytes_of(all)})),
        group.start(request(Verb::reduce_scatter, {bytes_of(all)}, {bytes_of(total)})),
        group.start(request(Verb::send, {bytes_of(own)}, {}, (rank + 1) % size)),
        group.start(request(Verb::all_reduce, {}, {bytes_of(total)}))};
    group.announce_end(started.back());
    EXPECT_EQ(group.next_ended(), started.back()->id);
    for (const auto& operation : started) EXPECT_EQ(finish(group, operation), "");
    const int sum = size * size * (size - 1) / 2;
    EXPECT_TRUE(operation == Floats(kManyFrames, static_cast<float>(before)));
    EXPECT_TRUE(total == Floats(kManyFrames, static_cast<float>(sum)));
  });
}

TEST_P(Groups, AnAbortAtAnyMomentReachesEveryRank) {
  on_every_rank([&](Group& group, int rank) {
    Floats floats(kManyFrames);
    std::string error = add(group, floats);
    [[maybe_unused]] const auto aborting = std::async(std::launch::async, [&] {
      if (rank == 1) group.abort("gave up");
    });
    while (error.empty()) error = add(group, floats);
    if (rank != 1) {
      EXPECT_EQ(error, "rank 1 (a thread) gave up");
    }
  });
}

TEST_P(Groups, ARankThatLeavesFinishesWhatItHasStarted) {
  on_every_rank([&](Group& group, int rank) {
    Floats floats(kManyFrames, 1);
    const auto last = group.start(request(Verb::all_reduce, {}, {bytes_of(floats)}));
    if (rank == 0) group.close();
    EXPECT_EQ(finish(group, last), "");
    EXPECT_TRUE(floats == Floats(kManyFrames, static_cast<float>(size)));
  });
  on_every_rank([&](Group& group, int rank) {
    Floats floats(1);
    if (rank == 0) return;
    EXPECT_TRUE(add(group, floats).starts_with("rank 0 (a thread) has left the group"));
  });
}

TEST_P(Groups, ATimeOutNamesTheRankThatHasNotCalled) {
  on_every_rank([&](Group& group, int) { finish(group, group.start({})); });
  groups[1].set_timeout(50ms);
  on_every_rank([&](Group& group, int rank) {
    Floats floats(1);
    if (rank == 2) return;
    const std::string error = add(group, floats);
    EXPECT_NE(error.find("for rank 2 (a thread) to join"), std::string::npos) << error;
  });
}

TEST(Forming, AnAbortAtAnyMomentEndsIt) {
  const bulk::Network network{{std::string(32, 'k'), "print", "the test"}};
  for (int round = 0; round < 50; ++round) {
    Group group(0, 1, kTestTimeout);
    const std::string address = group.local_address();
    auto aborting = std::async(std::launch::async, [&] { group.abort("aborted"); });
    const auto keep_forming = [&] {
      while (group.local_address() == address) group.listen("127.0.0.1", network);
    };
    EXPECT_THROW(keep_forming(), Error);
    aborting.get();
    EXPECT_EQ(group.local_address(), address);
    EXPECT_THROW(group.join({{"a", "a thread", address, ""}}, network), Error);
  }
}

}  // namespace
}  // namespace monarch::collective
