#pragma once

#include <cstring>
#include <string_view>

#include "monarch/base/buffer.h"
#include "monarch/base/error.h"

// A Python value's body is: the number of parts, the size of each, and the parts. The first part is
// the pickle, and each later one starts at a multiple of Buffer::kAlignment.
namespace monarch::payload {

using Word = std::uint64_t;

inline std::size_t aligned(std::size_t offset) {
  return (offset + Buffer::kAlignment - 1) / Buffer::kAlignment * Buffer::kAlignment;
}

/// Calls `use(index, part)` for each. Throws `Error` if the body is malformed.
template <class Use>
void for_each_part(std::string_view body, Use use) {
  const auto require = [](bool holds) {
    if (!holds) throw Error(Code::protocol, "a message's body is malformed");
  };
  const auto word = [&](std::size_t index) {
    require(index < body.size() / sizeof(Word));
    Word value = 0;
    std::memcpy(&value, body.data() + (index * sizeof(Word)), sizeof value);
    return value;
  };
  const Word parts = word(0);
  require(parts != 0 && parts < body.size() / sizeof(Word));
  std::size_t offset = (1 + parts) * sizeof(Word);
  for (Word index = 0; index < parts; ++index) {
    const Word size = word(1 + index);
    require(offset <= body.size() && size <= body.size() - offset);
    use(index, body.substr(offset, size));
    offset = aligned(offset + size);
  }
}

}  // namespace monarch::payload
