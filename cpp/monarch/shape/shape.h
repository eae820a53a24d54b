#pragma once

#include <map>
#include <string>
#include <string_view>

#include "monarch/shape/extent.h"
#include "monarch/shape/slice.h"

namespace monarch {

/// A shape is a view of some ranks, with named dimensions. Every operation returns a new view in
/// time that depends only on the number of dimensions, and throws `Error` on bad arguments.
class Shape {
 public:
  Shape() = default;
  Shape(Labels labels, Slice slice);
  /// Ranks from 0, in row-major order.
  explicit Shape(const Extent& extent);

  const Extent& extent() const { return extent_; }
  const Slice& slice() const { return slice_; }

  /// Fixes one index and removes the dimension.
  Shape at(std::string_view label, Index index) const;
  /// Keeps the indices `begin, begin + step, ...` below `end`. There must be at least one.
  Shape select(std::string_view label, Index begin, Index end, Index step = 1) const;
  /// Replaces each dimension in `parts` with several, outermost first. `sizes` gives the sizes of
  /// the new ones; one for each split may be left out.
  Shape split(const std::map<std::string, Labels>& parts, std::map<std::string, Index> sizes) const;
  /// Joins all dimensions into one. The view must be dense.
  Shape flatten(const std::string& label) const;
  /// Like `{hosts=2,gpus=4}`.
  std::string to_string() const;

  bool operator==(const Shape&) const = default;

 private:
  Extent extent_;
  Slice slice_;
};

}  // namespace monarch
