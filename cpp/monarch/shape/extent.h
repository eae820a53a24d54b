#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace monarch {

using Index = std::int64_t;
using Indices = std::vector<Index>;
using Labels = std::vector<std::string>;

/// The product of `sizes`. Throws if one is negative or the product overflows.
Index product(const Indices& sizes);

/// An extent is a list of named dimensions with their sizes. With no dimension, it holds one
/// element.
class Extent {
 public:
  Extent() = default;
  /// Throws on repeated labels, negative sizes or lists of unequal length.
  Extent(Labels labels, Indices sizes);

  const Labels& labels() const { return labels_; }
  const Indices& sizes() const { return sizes_; }
  Index count() const { return product(sizes_); }
  std::optional<std::size_t> find(std::string_view label) const;
  /// The position of `label`. Throws if there is none.
  std::size_t dimension(std::string_view label) const;
  Index size(std::string_view label) const { return sizes_[dimension(label)]; }
  /// Like `{hosts: 2, gpus: 4}`.
  std::string to_string() const;

  bool operator==(const Extent&) const = default;

 private:
  Labels labels_;
  Indices sizes_;
};

/// A point is one element of an extent, identified by its row-major rank.
class Point {
 public:
  Point() = default;
  /// Throws if `rank` lies outside `extent`.
  Point(Index rank, Extent extent);

  Index rank() const { return rank_; }
  const Extent& extent() const { return extent_; }
  Indices coordinates() const;
  Index at(std::string_view label) const { return coordinates()[extent_.dimension(label)]; }
  /// Like `{'hosts': 0/2, 'gpus': 3/4}`.
  std::string to_string() const;

  bool operator==(const Point&) const = default;

 private:
  Index rank_ = 0;
  Extent extent_;
};

}  // namespace monarch
