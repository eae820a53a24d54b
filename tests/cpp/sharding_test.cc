#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "monarch/base/error.h"
#include "monarch/sharding/reshard.h"

namespace monarch::sharding {
namespace {

/// A rank's own matrix, with each element's place in the whole as its value.
std::vector<std::int64_t> places(const Sharding& sharding, std::uint32_t rank) {
  const Indices shape = sharding.local_shape(rank);
  std::vector<std::int64_t> own(std::size_t(shape[0] * shape[1]), -1);
  for (const Piece& piece : sharding.pieces(rank)) {
    for (std::int64_t row = 0; row < piece.size[0]; ++row) {
      const auto begin =
          own.begin() + (piece.local_offset[0] + row) * shape[1] + piece.local_offset[1];
      std::iota(begin, begin + piece.size[1],
                (piece.offset[0] + row) * sharding.shape()[1] + piece.offset[1]);
    }
  }
  return own;
}

TEST(Resharding, AFusedMatrixIsSplitByHeadsAndThenByRows) {
  const Sharding sharding({12, 1}, {{0, 1, {0, 2, 4}}, {0, 2, {0, 3, 6}}}, {0, 1, 2, 3});
  EXPECT_EQ(places(sharding, 1), Indices({2, 3, 6}));
  EXPECT_EQ(places(sharding, 2), Indices({5, 8, 9}));
  EXPECT_THROW(Sharding({12}, {{0, 1, {0, 5}}}, {0}), Error);
}

TEST(Resharding, EveryElementArrivesOnceFromAnyShardingToAnyOther) {
  const std::vector<Sharding> all{{{12, 6}, {}, {0, 1, 2, 3}},
                                  {{12, 6}, {}, {2}},
                                  {{12, 6}, {{0, 1, {0, 5, 10, 12, 12}}}, {0, 1, 2, 3}},
                                  {{12, 6}, {{1, 1, {0, 1, 2}}}, {2, 3}},
                                  {{12, 6}, {{1, 1, {0, 3, 6}}, {0, 2, {0, 0, 12}}}, {0, 1, 2, 3}},
                                  {{12, 6}, {{0, 1, {0, 2, 4}}, {0, 2, {0, 3, 6}}}, {0, 1, 2, 3}}};
  for (std::size_t pair = 0; pair < 2 * all.size() * all.size(); ++pair) {
    const Sharding& from = all[pair / 2 / all.size()];
    const Sharding& to = all[pair / 2 % all.size()];
    const std::uint32_t first = pair % 2 == 0 ? 0 : 4;  // the same mesh, or another
    for (const std::uint32_t rank : to.ranks()) {
      const std::int64_t width = to.local_shape(rank)[1];
      Indices own(places(to, rank).size(), -1);
      for (const PieceTransfer& transfer : reshard(from, to, first, first + rank)) {
        if (transfer.receiver != first + rank) continue;
        EXPECT_TRUE(&from != &to || first > 0 || transfer.sender == rank);
        const auto is_twin = [&](const PieceTransfer& other) {
          return other.receiver == transfer.receiver &&
                 other.sender_offset == transfer.sender_offset;
        };
        EXPECT_TRUE(std::ranges::any_of(reshard(from, to, first, transfer.sender), is_twin));
        const Indices source = places(from, transfer.sender);
        for (std::int64_t at = 0; at < transfer.size[0] * transfer.size[1]; ++at) {
          const auto place = [&](const Indices& offset, std::int64_t stride) {
            return std::size_t((offset[0] + at / transfer.size[1]) * stride + offset[1] +
                               at % transfer.size[1]);
          };
          const std::int64_t value =
              source.at(place(transfer.sender_offset, from.local_shape(transfer.sender)[1]));
          EXPECT_EQ(std::exchange(own.at(place(transfer.receiver_offset, width)), value), -1);
        }
      }
      EXPECT_EQ(own, places(to, rank)) << pair;
    }
  }
}

Indices indices_of(const Selection& selection) {
  Indices all;
  for (const Piece& piece : selection.pieces()) {
    EXPECT_EQ(piece.local_offset[0], std::ssize(all));
    for (Index i = 0; i < piece.size[0]; ++i) all.push_back(piece.offset[0] + i);
  }
  return all;
}

TEST(Selection, AStridedShardHasAChunkOfEachOuterChunk) {
  Selection selection({11});
  selection.keep_chunk(0, 1, 2, 3);
  EXPECT_EQ(indices_of(selection), Indices({2, 3, 6, 7, 10}));
  selection.keep_chunk(0, 0, 2);
  EXPECT_EQ(indices_of(selection), Indices({2, 3, 6}));
  selection.keep_chunk(0, 3, 4);
  EXPECT_TRUE(selection.pieces().empty());
  EXPECT_THROW(selection.keep_chunk(1, 0, 2), Error);
  EXPECT_THROW(selection.keep_chunk(0, 2, 2), Error);
}

TEST(Overlaps, AreGivenInBothLocalTensors) {
  const std::vector<Piece> source{{{0, 0}, {2, 4}, {0, 0}}, {{6, 0}, {2, 4}, {2, 0}}};
  const auto found = overlaps(source, {{{2, 1}, {5, 2}, {0, 0}}});
  ASSERT_EQ(found.size(), 1);
  EXPECT_EQ(found[0].source_offset, Indices({2, 1}));
  EXPECT_EQ(found[0].target_offset, Indices({4, 0}));
  EXPECT_EQ(found[0].size, Indices({1, 2}));
  EXPECT_EQ(overlaps({Piece{}}, {Piece{}}).size(), 1);  // a scalar
  EXPECT_THROW(overlaps(source, {Piece{}}), Error);
}

}  // namespace
}  // namespace monarch::sharding
