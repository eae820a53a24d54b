#include "monarch/base/ranges.h"

#include <algorithm>

namespace monarch {

void Ranges::add(std::uint32_t begin, std::uint32_t end) {
  if (begin >= end) return;
  const auto first = std::ranges::lower_bound(spans_, begin, {}, &Span::end);
  const auto last = std::ranges::upper_bound(spans_, end, {}, &Span::begin);
  if (first == last) {
    spans_.insert(first, {begin, end});
    return;
  }
  *first = {std::min(begin, first->begin), std::max(end, (last - 1)->end)};
  spans_.erase(first + 1, last);
}

void Ranges::add(const Ranges& other) {
  for (const Span& span : other.spans_) add(span.begin, span.end);
}

std::uint32_t Ranges::count() const {
  std::uint32_t sum = 0;
  for (const Span& span : spans_) sum += span.end - span.begin;
  return sum;
}

std::vector<Ranges::Span>::const_iterator Ranges::reaching(std::uint32_t member) const {
  return std::ranges::upper_bound(spans_, member, {}, &Span::end);
}

bool Ranges::contains(std::uint32_t member) const {
  const auto span = reaching(member);
  return span != spans_.end() && span->begin <= member;
}

Ranges Ranges::within(const Ranges& other) const {
  if (spans_.size() > other.spans_.size()) return other.within(*this);
  Ranges common;
  for (const auto [begin, end] : spans_) {
    for (auto at = other.reaching(begin); at != other.spans_.end() && at->begin < end; ++at) {
      common.spans_.push_back({std::max(begin, at->begin), std::min(end, at->end)});
    }
  }
  return common;
}

Ranges Ranges::without(const Ranges& other) const {
  Ranges rest;
  for (auto [begin, end] : spans_) {
    for (auto at = other.reaching(begin); at != other.spans_.end() && at->begin < end; ++at) {
      rest.add(begin, at->begin);
      begin = at->end;
    }
    rest.add(begin, end);
  }
  return rest;
}

}  // namespace monarch
