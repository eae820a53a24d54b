#pragma once

#include <chrono>
#include <cstddef>
#include <string>

#include "monarch/base/time.h"

namespace monarch {

/// How long a test waits for something that should happen at once.
inline constexpr Duration kTestTimeout = std::chrono::seconds(20);

/// Bytes that depend on `seed`, with a prime period so that a misplaced block shows.
inline std::string sample_bytes(std::size_t size, std::size_t seed) {
  std::string bytes;
  for (std::size_t i = 0; i < 251; ++i) bytes += static_cast<char>((i * 7) + (seed * 13));
  while (bytes.size() < size) bytes += bytes;
  bytes.resize(size);
  return bytes;
}

}  // namespace monarch
