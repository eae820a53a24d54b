#include "monarch/shape/extent.h"

#include <algorithm>
#include <set>

#include "monarch/base/error.h"

namespace monarch {

Index product(const Indices& sizes) {
  Index count = 1;
  for (const Index size : sizes) {
    if (size < 0) throw Error(Code::invalid_argument, "a size cannot be negative, got ", size);
    if (__builtin_mul_overflow(count, size, &count)) {
      throw Error(Code::invalid_argument, "the product of the sizes does not fit in 63 bits");
    }
  }
  return count;
}

Extent::Extent(Labels labels, Indices sizes)
    : labels_(std::move(labels)), sizes_(std::move(sizes)) {
  if (labels_.size() != sizes_.size()) {
    throw Error(Code::invalid_argument, labels_.size(), " labels for ", sizes_.size(),
                " dimensions");
  }
  std::set<std::string_view> seen;
  for (const auto& label : labels_) {
    if (!seen.insert(label).second) {
      throw Error(Code::invalid_argument, "Duplicate dimension name '", label, "'");
    }
  }
  product(sizes_);
}

std::optional<std::size_t> Extent::find(std::string_view label) const {
  const auto found = std::ranges::find(labels_, label);
  if (found == labels_.end()) return {};
  return found - labels_.begin();
}

std::size_t Extent::dimension(std::string_view label) const {
  if (const auto found = find(label)) return *found;
  throw Error(Code::invalid_argument, "no dimension '", label, "' in ", to_string());
}

std::string Extent::to_string() const {
  std::string out;
  for (std::size_t i = 0; i < labels_.size(); ++i) {
    out += text(i == 0 ? "" : ", ", labels_[i], ": ", sizes_[i]);
  }
  return text("{", out, "}");
}

Point::Point(Index rank, Extent extent) : rank_(rank), extent_(std::move(extent)) {
  if (rank < 0 || rank >= extent_.count()) {
    throw Error(Code::invalid_argument, "rank ", rank, " lies outside ", extent_.to_string());
  }
}

Indices Point::coordinates() const {
  Indices result = extent_.sizes();
  Index rest = rank_;
  for (std::size_t i = result.size(); i-- > 0;) {
    result[i] = rest % extent_.sizes()[i];
    rest /= extent_.sizes()[i];
  }
  return result;
}

std::string Point::to_string() const {
  const Indices at = coordinates();
  std::string out;
  for (std::size_t i = 0; i < at.size(); ++i) {
    out += text(i == 0 ? "'" : ", '", extent_.labels()[i], "': ", at[i], "/", extent_.sizes()[i]);
  }
  return text("{", out, "}");
}

}  // namespace monarch
