#pragma once

#include <cstdint>
#include <vector>

// Where the parts of a tensor are, and which must move for it to be spread in another way.
namespace monarch::rdma {

using Indices = std::vector<std::int64_t>;

/// Divides one dimension of what earlier splits have left.
struct AxisSplit {
  std::uint32_t dim = 0;
  /// Rank `r` takes part `r / stride`, modulo the number of parts.
  std::uint32_t stride = 1;
  /// Part `i` runs from `bounds[i]` to `bounds[i + 1]`. If the last bound is less than the
  /// dimension, the pattern repeats, as for the query, key and value in one matrix.
  Indices bounds;
};

/// A box of the whole tensor, and where it lies in a rank's own.
struct Piece {
  Indices offset;
  Indices size;
  Indices local_offset;
};

class Sharding {
 public:
  /// Only `ranks` hold anything. Throws `Error` if a split does not fit.
  Sharding(Indices shape, std::vector<AxisSplit> splits, std::vector<std::uint32_t> ranks);

  const Indices& shape() const { return shape_; }
  const std::vector<std::uint32_t>& ranks() const { return ranks_; }
  bool holds(std::uint32_t rank) const;
  Indices local_shape(std::uint32_t rank) const;
  /// None is empty.
  std::vector<Piece> pieces(std::uint32_t rank) const;
  /// Equal for ranks with the same pieces.
  std::uint64_t part(std::uint32_t rank) const;
  /// Whether it is the lowest rank with its pieces.
  bool is_first_holder(std::uint32_t rank) const;

 private:
  struct Run {
    std::int64_t first;
    std::int64_t count;
  };
  std::vector<std::vector<Run>> runs(std::uint32_t rank) const;

  Indices shape_;
  std::vector<AxisSplit> splits_;
  std::vector<std::uint32_t> ranks_;
};

/// Copies a box from one member's own tensor to another's.
struct PieceTransfer {
  std::uint32_t sender = 0;
  std::uint32_t receiver = 0;
  Indices sender_offset;
  Indices receiver_offset;
  Indices size;
};

/// The transfers in which `member` has a part. Both ends list theirs in the same order. A sender's
/// member number is its rank in `from`; a receiver's is its rank in `to`, plus `first_receiver`.
/// What a member has itself is not fetched, and copies of a part share the work of sending it.
std::vector<PieceTransfer> reshard(const Sharding& from, const Sharding& to,
                                   std::uint32_t first_receiver, std::uint32_t member);

}  // namespace monarch::rdma
