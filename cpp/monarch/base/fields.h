#pragma once

#include <tuple>

/// Lists the members of a struct that `wire/codec.h` sends, in their order on the wire.
#define MONARCH_FIELDS(...)                       \
  auto fields() { return std::tie(__VA_ARGS__); } \
  auto fields() const { return std::tie(__VA_ARGS__); }
