#include <gtest/gtest.h>

#include "monarch/base/error.h"
#include "monarch/weights/layout.h"

namespace monarch::weights {
namespace {

// Two of the four rows of a matrix, each of which fills four blocks.
StoredTensor two_rows(const std::string& name, Index first) {
  return {name, "float32", 4, {4, 256}, {2, 256}, {{{first, 0}, {2, 256}, {0, 0}}}};
}

ShardLayout shard_with_rows(Index first) {
  return ShardLayout::arrange({two_rows("w", first)}, {0});
}

TEST(WeightLayout, TiedTensorsAreStoredOnce) {
  const ShardLayout layout = ShardLayout::from_bytes(
      ShardLayout::arrange({two_rows("a", 0), two_rows("b", 0), two_rows("c", 0)}, {7, 8, 7})
          .to_bytes());
  EXPECT_EQ(layout.bytes(), 4096);
  EXPECT_EQ(layout.tensors()[1].start, 2048);
  EXPECT_EQ(layout.tensors()[2].start, 0);
}

TEST(WeightLayout, AReaderFetchesOnlyItsBlocksAndEachFromTheLowestRank) {
  const VersionLayout version({shard_with_rows(0), shard_with_rows(0), shard_with_rows(2)});
  version.check_complete();
  const ReadPlan plan = version.plan({{"w", {{{1, 64}, {3, 65}, {0, 0}}}}});
  EXPECT_EQ(plan.shards(), std::vector<std::size_t>({0, 2}));
  EXPECT_EQ(plan.blocks(0), std::string({0, 0, 0, 0, 0, 1, 1, 0}));
  EXPECT_EQ(plan.blocks(2), std::string({0, 1, 1, 0, 0, 1, 1, 0}));
}

TEST(WeightLayout, GapsAndReplicasThatDifferAreRefused) {
  const VersionLayout version({shard_with_rows(0), shard_with_rows(0)});
  EXPECT_THROW(version.check_complete(), Error);
  EXPECT_THROW(version.plan({{"w", {{{0, 0}, {4, 256}, {0, 0}}}}}), Error);
  version.check_replicas_agree({{5}, {5}});
  version.check_replicas_agree({{5}, {}});
  EXPECT_THROW(version.check_replicas_agree({{5}, {6}}), Error);
}

}  // namespace
}  // namespace monarch::weights
