#pragma once

#include <cstdint>
#include <vector>

#include "monarch/sharding/piece.h"

// How a plan spreads a tensor over all its ranks, and the transfers from one plan to another.
namespace monarch::sharding {

/// An axis split divides among the ranks what earlier splits have left of one dimension.
struct AxisSplit {
  std::uint32_t dim = 0;
  /// Rank `r` takes part `r / stride`, modulo the number of parts.
  std::uint32_t stride = 1;
  /// Part `i` runs from `bounds[i]` to `bounds[i + 1]`. If the last bound is less than the
  /// dimension, the pattern repeats, as for the query, key and value in one matrix.
  Indices bounds;
};

/// A sharding says which pieces of one tensor each rank holds.
class Sharding {
 public:
  /// Only `ranks` hold anything. Throws `Error` if a split does not fit.
  Sharding(Indices shape, std::vector<AxisSplit> splits, std::vector<std::uint32_t> ranks);

  const Indices& shape() const { return shape_; }
  const std::vector<std::uint32_t>& ranks() const { return ranks_; }
  bool holds(std::uint32_t rank) const;
  Indices local_shape(std::uint32_t rank) const { return selection(rank).local_shape(); }
  /// No piece is empty.
  std::vector<Piece> pieces(std::uint32_t rank) const;
  /// Returns a number that is equal for ranks with the same pieces.
  std::uint64_t part(std::uint32_t rank) const;
  /// Whether it is the lowest rank with its pieces.
  bool is_first_holder(std::uint32_t rank) const;

 private:
  Selection selection(std::uint32_t rank) const;

  Indices shape_;
  std::vector<AxisSplit> splits_;
  std::vector<std::uint32_t> ranks_;
};

/// A piece transfer copies a box from one member's local tensor to another's.
struct PieceTransfer {
  std::uint32_t sender = 0;
  std::uint32_t receiver = 0;
  Indices sender_offset;
  Indices receiver_offset;
  Indices size;
};

/// Returns the transfers that `member` sends or receives. Both ends list theirs in the same order.
/// A sender's member number is its rank in `from`; a receiver's is its rank in `to`, plus
/// `first_receiver`. A member fetches nothing that it has, and replicas share the work of sending.
std::vector<PieceTransfer> reshard(const Sharding& from, const Sharding& to,
                                   std::uint32_t first_receiver, std::uint32_t member);

}  // namespace monarch::sharding
