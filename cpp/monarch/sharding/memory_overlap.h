#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace monarch::sharding {

/// A strided view says where the elements of a tensor or an array lie in memory. It has at least
/// one element.
struct Strided {
  std::int64_t address = 0;  // of the element whose indices are all 0
  std::int64_t element_bytes = 0;
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> stride_bytes;  // may be 0 or negative
};

/// A memory overlap is a group of views that share bytes.
struct MemoryOverlap {
  std::vector<std::size_t> members;  // positions in the input
  std::int64_t begin = 0;            // the addresses between which they all lie
  std::int64_t end = 0;
};

/// Groups the views that have bytes in common, directly or through others, without comparing every
/// pair. Views that only interleave, as the columns of a matrix do, are told apart by their
/// strides. Where that cannot be done, they count as overlapping. Views that are alone are left
/// out.
std::vector<MemoryOverlap> find_memory_overlaps(const std::vector<Strided>& views);

}  // namespace monarch::sharding
