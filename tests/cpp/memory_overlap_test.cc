#include "monarch/sharding/memory_overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>
#include <utility>

namespace monarch::sharding {
namespace {

std::set<std::int64_t> bytes_of(const Strided& view) {
  std::set<std::int64_t> bytes;
  for (std::int64_t i = 0; i < view.element_bytes; ++i) bytes.insert(view.address + i);
  for (std::size_t dim = 0; dim < view.sizes.size(); ++dim) {
    for (const std::int64_t byte : std::exchange(bytes, {})) {
      for (std::int64_t i = 0; i < view.sizes[dim]; ++i) {
        bytes.insert(byte + (i * view.stride_bytes[dim]));
      }
    }
  }
  return bytes;
}

TEST(MemoryOverlap, ViewsWithAByteInCommonAreInOneGroup) {
  for (unsigned seed = 0; seed < 3000; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](unsigned end) { return static_cast<std::int64_t>(random() % end); };
    std::vector<Strided> views(4);
    for (Strided& view : views) {
      view = {1000 + below(100),
              1 + below(2),
              {1 + below(4), 1 + below(3)},
              {16 * (below(5) - 2), below(7) - 2}};
    }
    std::vector<std::size_t> group_of{0, 1, 2, 3};
    for (const MemoryOverlap& group : find_memory_overlaps(views)) {
      for (const std::size_t member : group.members) {
        group_of[member] = group.members[0];
        const auto bytes = bytes_of(views[member]);
        EXPECT_TRUE(group.begin <= *bytes.begin() && *bytes.rbegin() < group.end) << seed;
      }
    }
    for (std::size_t i = 0; i < views.size(); ++i) {
      const auto own = bytes_of(views[i]);
      for (std::size_t j = 0; j < i; ++j) {
        const bool share = std::ranges::any_of(
            bytes_of(views[j]), [&](std::int64_t byte) { return own.contains(byte); });
        EXPECT_TRUE(!share || group_of[i] == group_of[j]) << seed;
      }
    }
  }
}

TEST(MemoryOverlap, TheColumnsAndTilesOfAMatrixAreApart) {
  constexpr std::int64_t kWidth = 50'000;
  std::vector<Strided> columns;
  std::vector<Strided> tiles;
  for (std::int64_t i = 0; i < kWidth; ++i) {
    columns.push_back({4 * i, 4, {8}, {4 * kWidth}});
    tiles.push_back({(i % 100 * 8) + (i / 100 * 1600), 4, {2, 2}, {800, 4}});
  }
  EXPECT_TRUE(find_memory_overlaps(columns).empty());
  EXPECT_TRUE(find_memory_overlaps(tiles).empty());
}

}  // namespace
}  // namespace monarch::sharding
