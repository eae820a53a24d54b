#pragma once

#include <cstdint>
#include <vector>

#include "monarch/base/fields.h"
#include "monarch/shape/extent.h"

// The one description of a sharded tensor: what a rank holds of it is a list of `Piece`s.
namespace monarch::sharding {

/// A piece is a box of the whole tensor, and the place of that box in a rank's local tensor.
struct Piece {
  Indices offset;
  Indices size;
  Indices local_offset;
  MONARCH_FIELDS(offset, size, local_offset)
};

/// An overlap is a box that two ranks both hold. Its offsets are in their local tensors.
struct Overlap {
  Indices source_offset;
  Indices target_offset;
  Indices size;
};

/// Returns the boxes that the two lists have in common, in the order of `source` and then of
/// `target`. Throws `Error` unless all pieces have the same number of dimensions.
std::vector<Overlap> overlaps(const std::vector<Piece>& source, const std::vector<Piece>& target);

/// A selection is the part of a tensor that is left after its dimensions have been narrowed, one
/// after the other. It starts as the whole tensor.
class Selection {
 public:
  /// The indices from `begin` to just below `end`.
  struct Interval {
    Index begin = 0;
    Index end = 0;
  };

  explicit Selection(const Indices& shape);

  /// Keeps only these intervals of a dimension. They rise, and count the indices that are left.
  void keep(std::size_t dim, const std::vector<Interval>& intervals);
  /// Keeps chunk number `index` of `count`, as `torch.chunk` divides a dimension and as DTensor's
  /// `Shard` does. With a `split_factor` above 1, which is DTensor's strided shard, it first
  /// divides the dimension into that many chunks, and keeps a chunk of each.
  /// Throws `Error` if there is no such dimension or chunk.
  void keep_chunk(std::size_t dim, Index index, Index count, Index split_factor = 1);

  Index local_size(std::size_t dim) const;
  Indices local_shape() const;
  /// No piece is empty, and neighbouring intervals make one piece.
  std::vector<Piece> pieces() const;

 private:
  std::vector<std::vector<Interval>> intervals_;  // for each dimension, in the whole tensor
};

}  // namespace monarch::sharding
