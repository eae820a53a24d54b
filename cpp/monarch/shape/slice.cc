#include "monarch/shape/slice.h"

#include <algorithm>

#include "monarch/base/error.h"

namespace monarch {

Slice::Slice(Index offset, Indices sizes, Indices strides)
    : offset_(offset),
      sizes_(std::move(sizes)),
      strides_(std::move(strides)),
      count_(product(sizes_)) {
  if (sizes_.size() != strides_.size()) {
    throw Error(Code::invalid_argument, sizes_.size(), " sizes for ", strides_.size(), " strides");
  }
  if (offset < 0 || std::ranges::any_of(strides_, [](Index stride) { return stride < 0; })) {
    throw Error(Code::invalid_argument, "offsets and strides cannot be negative");
  }
  Index last = offset;
  for (const std::size_t i : dimensions_by_stride()) {
    if (strides_[i] <= last - offset) {
      throw Error(Code::invalid_argument, "stride ", strides_[i],
                  " overlaps a smaller dimension, so members could repeat");
    }
    Index span = 0;
    if (__builtin_mul_overflow(sizes_[i] - 1, strides_[i], &span) ||
        __builtin_add_overflow(last, span, &last)) {
      throw Error(Code::invalid_argument, "the last member does not fit in 63 bits");
    }
  }
}

Slice Slice::row_major(const Indices& sizes) {
  Indices strides(sizes.size(), 1);
  for (std::size_t i = sizes.size(); i-- > 1;) {
    strides[i - 1] = product({strides[i], std::max<Index>(sizes[i], 1)});
  }
  return {0, sizes, std::move(strides)};
}

std::vector<Slice> Slice::from_list(const Indices& members) {
  if (std::ranges::any_of(members, [](Index member) { return member < 0; })) {
    throw Error(Code::invalid_argument, "members cannot be negative");
  }
  std::vector<Slice> runs;
  for (std::size_t begin = 0, end = 0; begin < members.size(); begin = end) {
    end = begin + 1;
    const Index stride =
        end < members.size() ? std::max<Index>(members[end] - members[begin], 1) : 1;
    while (end < members.size() && members[end] - members[end - 1] == stride) ++end;
    runs.emplace_back(members[begin], Indices{static_cast<Index>(end - begin)}, Indices{stride});
  }
  return runs;
}

Index Slice::get(Index position) const {
  if (position < 0 || position >= count_) {
    throw Error(Code::out_of_range, "position ", position, " in a slice of ", count_);
  }
  Index member = offset_;
  for (std::size_t i = sizes_.size(); position != 0 && i-- > 0;) {
    member += position % sizes_[i] * strides_[i];
    position /= sizes_[i];
  }
  return member;
}

Index Slice::at(const Indices& coordinates) const {
  if (coordinates.size() != sizes_.size()) {
    throw Error(Code::invalid_argument, coordinates.size(), " coordinates for ", sizes_.size(),
                " dimensions");
  }
  Index member = offset_;
  for (std::size_t i = 0; i < sizes_.size(); ++i) {
    if (coordinates[i] < 0 || coordinates[i] >= sizes_[i]) {
      throw Error(Code::out_of_range, "index ", coordinates[i], " in a dimension of ", sizes_[i]);
    }
    member += coordinates[i] * strides_[i];
  }
  return member;
}

std::optional<Index> Slice::position(Index member) const {
  const auto at = coordinates(member);
  if (!at) return {};
  Index result = 0;
  for (std::size_t i = 0; i < sizes_.size(); ++i) result = (result * sizes_[i]) + (*at)[i];
  return result;
}

std::optional<Indices> Slice::coordinates(Index member) const {
  if (member < offset_ || count_ == 0) return {};
  Index rest = member - offset_;
  Indices result(sizes_.size());
  auto order = dimensions_by_stride();
  std::ranges::reverse(order);
  for (const std::size_t i : order) {
    result[i] = rest / strides_[i];
    if (result[i] >= sizes_[i]) return {};
    rest %= strides_[i];
  }
  if (rest != 0) return {};
  return result;
}

// Smallest first, without the dimensions whose stride never counts.
std::vector<std::size_t> Slice::dimensions_by_stride() const {
  std::vector<std::size_t> order;
  for (std::size_t i = 0; i < sizes_.size(); ++i) {
    if (sizes_[i] > 1) order.push_back(i);
  }
  std::ranges::sort(order, {}, [&](std::size_t i) { return strides_[i]; });
  return order;
}

}  // namespace monarch
