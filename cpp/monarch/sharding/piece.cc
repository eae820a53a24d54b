#include "monarch/sharding/piece.h"

#include <algorithm>

#include "monarch/base/error.h"

namespace monarch::sharding {
namespace {

using Interval = Selection::Interval;

Interval common_interval(const Piece& one, const Piece& other, std::size_t dim) {
  return {std::max(one.offset[dim], other.offset[dim]),
          std::min(one.offset[dim] + one.size[dim], other.offset[dim] + other.size[dim])};
}

bool intersect(const Piece& one, const Piece& other) {
  for (std::size_t dim = 0; dim < one.size.size(); ++dim) {
    const Interval common = common_interval(one, other, dim);
    if (common.begin >= common.end) return false;
  }
  return true;
}

void check_dimensions(const std::vector<Piece>& pieces, std::size_t dims) {
  for (const Piece& piece : pieces) {
    if (piece.offset.size() != dims || piece.size.size() != dims ||
        piece.local_offset.size() != dims) {
      throw Error(Code::invalid_argument, "the pieces of a tensor differ in their dimensions");
    }
  }
}

// All chunks have the size of the first, except the last ones, which are shorter or empty.
Interval chunk_of(Interval whole, Index index, Index count) {
  const Index size = (whole.end - whole.begin + count - 1) / count;
  return {std::min(whole.begin + (index * size), whole.end),
          std::min(whole.begin + ((index + 1) * size), whole.end)};
}

}  // namespace

std::vector<Overlap> overlaps(const std::vector<Piece>& source, const std::vector<Piece>& target) {
  if (source.empty()) return {};
  const std::size_t dims = source.front().size.size();
  check_dimensions(source, dims);
  check_dimensions(target, dims);
  std::vector<Overlap> found;
  for (const Piece& from : source) {
    for (const Piece& to : target) {
      if (!intersect(from, to)) continue;
      Overlap overlap{from.local_offset, to.local_offset, Indices(dims)};
      for (std::size_t dim = 0; dim < dims; ++dim) {
        const Interval common = common_interval(from, to, dim);
        overlap.source_offset[dim] += common.begin - from.offset[dim];
        overlap.target_offset[dim] += common.begin - to.offset[dim];
        overlap.size[dim] = common.end - common.begin;
      }
      found.push_back(std::move(overlap));
    }
  }
  return found;
}

Selection::Selection(const Indices& shape) : intervals_(shape.size()) {
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] > 0) intervals_[dim].push_back({0, shape[dim]});
  }
}

void Selection::keep(std::size_t dim, const std::vector<Interval>& intervals) {
  std::vector<Interval> kept;
  auto next = intervals.begin();
  Index local_begin = 0;
  for (const Interval held : intervals_.at(dim)) {
    const Index local_end = local_begin + held.end - held.begin;
    const Index shift = held.begin - local_begin;
    for (; next != intervals.end() && next->begin < local_end; ++next) {
      const Interval common{std::max(next->begin, local_begin) + shift,
                            std::min(next->end, local_end) + shift};
      if (!kept.empty() && kept.back().end == common.begin) {
        kept.back().end = common.end;
      } else if (common.begin < common.end) {
        kept.push_back(common);
      }
      if (next->end > local_end) break;  // it goes on in the next one that is held
    }
    local_begin = local_end;
  }
  intervals_[dim] = std::move(kept);
}

void Selection::keep_chunk(std::size_t dim, Index index, Index count, Index split_factor) {
  if (dim >= intervals_.size() || index < 0 || index >= count || split_factor < 1) {
    throw Error(Code::invalid_argument, "dimension ", dim, " has no chunk ", index, " of ", count);
  }
  const Interval whole{0, local_size(dim)};
  std::vector<Interval> chunks;
  chunks.reserve(split_factor);
  for (Index outer = 0; outer < split_factor; ++outer) {
    chunks.push_back(chunk_of(chunk_of(whole, outer, split_factor), index, count));
  }
  keep(dim, chunks);
}

Index Selection::local_size(std::size_t dim) const {
  Index size = 0;
  for (const Interval held : intervals_.at(dim)) size += held.end - held.begin;
  return size;
}

Indices Selection::local_shape() const {
  Indices shape(intervals_.size());
  for (std::size_t dim = 0; dim < shape.size(); ++dim) shape[dim] = local_size(dim);
  return shape;
}

std::vector<Piece> Selection::pieces() const {
  std::vector<Piece> pieces(1);
  for (const std::vector<Interval>& dimension : intervals_) {
    std::vector<Piece> extended;
    for (const Piece& piece : pieces) {
      Index local_offset = 0;
      for (const Interval held : dimension) {
        Piece& next = extended.emplace_back(piece);
        next.offset.push_back(held.begin);
        next.size.push_back(held.end - held.begin);
        next.local_offset.push_back(local_offset);
        local_offset += held.end - held.begin;
      }
    }
    pieces = std::move(extended);
  }
  return pieces;
}

}  // namespace monarch::sharding
