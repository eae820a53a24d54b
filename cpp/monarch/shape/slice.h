#pragma once

#include <optional>
#include <vector>

#include "monarch/shape/extent.h"

namespace monarch {

/// A slice is a strided set of integers: coordinates `c` stand for `offset + sum(c[i] *
/// strides[i])`. No method takes time in proportion to the number of members.
class Slice {
 public:
  Slice() = default;
  /// Throws unless each stride steps past everything that the smaller ones reach, which is what
  /// keeps members distinct and the map invertible.
  Slice(Index offset, Indices sizes, Indices strides);

  static Slice row_major(const Indices& sizes);
  /// Covers `members`, in order, with as long one-dimensional runs as a greedy pass finds.
  static std::vector<Slice> from_list(const Indices& members);

  Index offset() const { return offset_; }
  const Indices& sizes() const { return sizes_; }
  const Indices& strides() const { return strides_; }
  Index count() const { return count_; }

  /// The member at a row-major position, or at coordinates. Both throw out of range.
  Index get(Index position) const;
  Index at(const Indices& coordinates) const;
  /// The inverses of `get` and `at`. Empty for a non-member.
  std::optional<Index> position(Index member) const;
  std::optional<Indices> coordinates(Index member) const;

  bool operator==(const Slice&) const = default;

 private:
  std::vector<std::size_t> dimensions_by_stride() const;

  Index offset_ = 0;
  Indices sizes_;
  Indices strides_;
  Index count_ = 1;
};

}  // namespace monarch
