#pragma once

#include <cstdint>
#include <vector>

#include "monarch/base/fields.h"

namespace monarch {

/// This is a set of ranks or hosts, stored as runs of numbers. Its size, and the time of each
/// operation, depend on the number of runs.
class Ranges {
 public:
  struct Span {
    std::uint32_t begin = 0;
    std::uint32_t end = 0;

    bool operator==(const Span&) const = default;
    MONARCH_FIELDS(begin, end)
  };

  Ranges() = default;
  Ranges(std::uint32_t begin, std::uint32_t end) { add(begin, end); }
  static Ranges only(std::uint32_t member) { return {member, member + 1}; }

  void add(std::uint32_t begin, std::uint32_t end);
  void add(const Ranges& other);

  /// The spans are in ascending order, and no two touch.
  const std::vector<Span>& spans() const { return spans_; }
  bool empty() const { return spans_.empty(); }
  std::uint32_t count() const;
  std::uint32_t first() const { return spans_.front().begin; }
  bool contains(std::uint32_t member) const;
  Ranges within(const Ranges& other) const;
  Ranges without(const Ranges& other) const;

  bool operator==(const Ranges&) const = default;

 private:
  /// The first span that ends after `member`.
  std::vector<Span>::const_iterator reaching(std::uint32_t member) const;

  std::vector<Span> spans_;
};

}  // namespace monarch
