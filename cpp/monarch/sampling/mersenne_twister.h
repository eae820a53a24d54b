#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace monarch::sampling {

/// This is the state of MT19937, which is torch's random generator on the CPU.
struct MersenneTwister {
  static constexpr std::size_t kWords = 624;

  std::array<std::uint32_t, kWords> words{};
  /// How many of the words have been drawn.
  std::size_t drawn = kWords;

  /// Passes over so many draws of 32 bits, many times faster than making them.
  void discard(std::uint64_t count);
};

}  // namespace monarch::sampling
