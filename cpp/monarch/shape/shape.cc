#include "monarch/shape/shape.h"

#include <algorithm>

#include "monarch/base/error.h"

namespace monarch {
namespace {

// The sizes of the `parts` of a dimension of size `whole`. Removes what it uses from `known`.
Indices part_sizes(const std::string& label, Index whole, const Labels& parts,
                   std::map<std::string, Index>& known) {
  Indices sizes(parts.size(), 1);
  std::optional<std::size_t> unknown;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (auto given = known.extract(parts[i])) {
      sizes[i] = given.mapped();
    } else if (unknown) {
      throw Error(Code::invalid_argument, "Cannot infer size of both '", parts[*unknown], "' and '",
                  parts[i], "' when splitting '", label, "': give one of them");
    } else {
      unknown = i;
    }
  }
  const Index given = product(sizes);
  if (given == 0 || (unknown ? whole % given != 0 : whole != given)) {
    throw Error(Code::invalid_argument, "dimension '", label, "' of size ", whole,
                " cannot be evenly divided into parts whose given sizes multiply to ", given);
  }
  if (unknown) sizes[*unknown] = whole / given;
  return sizes;
}

template <class T>
std::vector<T> without(std::vector<T> items, std::size_t position) {
  items.erase(items.begin() + static_cast<std::ptrdiff_t>(position));
  return items;
}

}  // namespace

Shape::Shape(Labels labels, Slice slice)
    : extent_(std::move(labels), slice.sizes()), slice_(std::move(slice)) {}

Shape::Shape(const Extent& extent) : extent_(extent), slice_(Slice::row_major(extent.sizes())) {}

Shape Shape::at(std::string_view label, Index index) const {
  const std::size_t i = extent_.dimension(label);
  if (index < 0 || index >= slice_.sizes()[i]) {
    throw Error(Code::out_of_range, label, "=", index, " lies outside ", extent_.to_string());
  }
  return {without(extent_.labels(), i),
          {slice_.offset() + (index * slice_.strides()[i]), without(slice_.sizes(), i),
           without(slice_.strides(), i)}};
}

Shape Shape::select(std::string_view label, Index begin, Index end, Index step) const {
  const std::size_t i = extent_.dimension(label);
  Indices sizes = slice_.sizes();
  Indices strides = slice_.strides();
  end = std::min(end, sizes[i]);
  if (step < 1) throw Error(Code::invalid_argument, "the step for '", label, "' must be positive");
  if (begin < 0 || begin >= end) {
    throw Error(Code::invalid_argument, "the range ", begin, ":", end, " of '", label,
                "' selects nothing in ", extent_.to_string());
  }
  const Index offset = slice_.offset() + (begin * strides[i]);
  sizes[i] = ((end - begin - 1) / step) + 1;
  strides[i] = product({strides[i], step});
  return {extent_.labels(), {offset, std::move(sizes), std::move(strides)}};
}

Shape Shape::split(const std::map<std::string, Labels>& parts,
                   std::map<std::string, Index> sizes) const {
  for (const auto& [label, names] : parts) extent_.dimension(label);
  Labels new_labels;
  Indices new_sizes;
  Indices new_strides;
  for (std::size_t i = 0; i < slice_.sizes().size(); ++i) {
    const std::string& label = extent_.labels()[i];
    const Labels names = parts.contains(label) ? parts.at(label) : Labels{label};
    const Slice inner = Slice::row_major(part_sizes(label, slice_.sizes()[i], names, sizes));
    for (std::size_t j = 0; j < names.size(); ++j) {
      new_labels.push_back(names[j]);
      new_sizes.push_back(inner.sizes()[j]);
      new_strides.push_back(product({inner.strides()[j], slice_.strides()[i]}));
    }
  }
  if (!sizes.empty()) {
    throw Error(Code::invalid_argument, "unused size constraints: '", sizes.begin()->first,
                "' is neither a dimension of ", extent_.to_string(), " nor a new name");
  }
  return {std::move(new_labels), {slice_.offset(), std::move(new_sizes), std::move(new_strides)}};
}

Shape Shape::flatten(const std::string& label) const {
  if (slice_.strides() != Slice::row_major(slice_.sizes()).strides()) {
    throw Error(Code::invalid_argument, "cannot flatten this view of ", extent_.to_string(),
                ": its members are not contiguous");
  }
  return {{label}, {slice_.offset(), {slice_.count()}, {1}}};
}

std::string Shape::to_string() const {
  std::string out;
  for (std::size_t i = 0; i < slice_.sizes().size(); ++i) {
    out += text(i == 0 ? "" : ",", extent_.labels()[i], "=", slice_.sizes()[i]);
  }
  return text("{", out, "}");
}

}  // namespace monarch
