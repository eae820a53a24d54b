#include "monarch/sharding/memory_overlap.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <set>

namespace monarch::sharding {
namespace {

using Members = std::vector<std::size_t>;

// Only so many strides of a group, the longest, are tried as periods.
constexpr std::size_t kPeriodsMax = 8;

// This is the range of addresses that one view touches.
struct ByteRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::size_t member = 0;
};

ByteRange span_of(const Strided& view, std::size_t member) {
  ByteRange span{view.address, view.address + view.element_bytes, member};
  for (std::size_t dim = 0; dim < view.sizes.size(); ++dim) {
    const std::int64_t reach = (view.sizes[dim] - 1) * view.stride_bytes.at(dim);
    if (reach < 0) {
      span.begin += reach;
    } else {
      span.end += reach;
    }
  }
  return span;
}

// Joins the intervals that touch the same bytes.
std::vector<MemoryOverlap> merged(std::vector<ByteRange> intervals) {
  std::ranges::stable_sort(intervals, {}, &ByteRange::begin);
  std::vector<MemoryOverlap> groups;
  for (const ByteRange& next : intervals) {
    if (groups.empty() || next.begin >= groups.back().end) {
      groups.push_back({.begin = next.begin, .end = next.end});
    }
    groups.back().members.push_back(next.member);
    groups.back().end = std::max(groups.back().end, next.end);
  }
  return groups;
}

// Cuts the group's memory into rows of `period` bytes, and groups its members by the columns that
// they use. Empty if one of them crosses the end of a row.
std::vector<MemoryOverlap> by_column(const std::vector<Strided>& views, const MemoryOverlap& group,
                                     std::int64_t period) {
  std::vector<ByteRange> columns;
  for (const std::size_t member : group.members) {
    const Strided& view = views[member];
    const std::int64_t begin = (span_of(view, member).begin - group.begin) % period;
    std::int64_t end = begin + view.element_bytes;
    for (std::size_t dim = 0; dim < view.sizes.size(); ++dim) {
      end += (view.sizes[dim] - 1) * (std::abs(view.stride_bytes[dim]) % period);
    }
    if (end > period) return {};
    columns.push_back({begin, end, member});
  }
  return merged(std::move(columns));
}

// Empty if no stride of its members separates them.
std::vector<MemoryOverlap> separated(const std::vector<Strided>& views,
                                     const MemoryOverlap& group) {
  std::set<std::int64_t, std::greater<>> periods;
  for (const std::size_t member : group.members) {
    for (const std::int64_t stride : views[member].stride_bytes) {
      if (stride != 0) periods.insert(std::abs(stride));
      if (periods.size() > kPeriodsMax) periods.erase(std::prev(periods.end()));
    }
  }
  for (const std::int64_t period : periods) {
    if (auto parts = by_column(views, group, period); parts.size() > 1) return parts;
  }
  return {};
}

}  // namespace

std::vector<MemoryOverlap> find_memory_overlaps(const std::vector<Strided>& views) {
  std::vector<MemoryOverlap> found;
  std::vector<Members> pending{Members(views.size())};
  std::iota(pending[0].begin(), pending[0].end(), 0);
  while (!pending.empty()) {
    std::vector<ByteRange> spans;
    for (const std::size_t member : pending.back()) spans.push_back(span_of(views[member], member));
    pending.pop_back();
    for (MemoryOverlap& group : merged(std::move(spans))) {
      if (group.members.size() == 1) continue;
      std::vector<MemoryOverlap> parts = separated(views, group);
      for (MemoryOverlap& part : parts) pending.push_back(std::move(part.members));
      if (parts.empty()) found.push_back(std::move(group));
    }
  }
  return found;
}

}  // namespace monarch::sharding
