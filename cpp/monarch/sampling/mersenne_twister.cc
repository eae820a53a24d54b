#include "monarch/sampling/mersenne_twister.h"

#include <algorithm>

namespace monarch::sampling {
namespace {

constexpr std::size_t kLag = 397;

std::uint32_t twisted(std::uint32_t word, std::uint32_t next, std::uint32_t lagged) {
  const std::uint32_t joined = (word & 0x80000000U) | (next & 0x7fffffffU);
  return lagged ^ (joined >> 1U) ^ ((0U - (joined & 1U)) & 0x9908b0dfU);
}

}  // namespace

void MersenneTwister::discard(std::uint64_t count) {
  // The new words follow the old ones, so that one loop without wrapping makes them all.
  std::array<std::uint32_t, 2 * kWords> both{};
  for (count += drawn; count > kWords; count -= kWords) {
    std::ranges::copy(words, both.begin());
    for (std::size_t i = 0; i < kWords; ++i) {
      both[i + kWords] = twisted(both[i], both[i + 1], both[i + kLag]);
    }
    std::copy_n(both.begin() + kWords, kWords, words.begin());
  }
  drawn = count;
}

}  // namespace monarch::sampling
