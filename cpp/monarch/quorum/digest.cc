#include "monarch/quorum/digest.h"

#include <array>
#include <bit>
#include <cstring>

namespace monarch::quorum {
namespace {

// The lanes are independent, so the processor works on all of them at once.
using DigestLanes = std::array<std::uint64_t, 4>;

// For each value of one argument this permutes the other, so no change of a single word is lost.
std::uint64_t absorb_word(std::uint64_t state, std::uint64_t word) {
  return std::rotl(state + word * 0x9e3779b97f4a7c15U, 29) * 0xd6e8feb86659fd93U;
}

void absorb_stripe(DigestLanes& lanes, std::string_view stripe) {
  for (std::uint64_t& lane : lanes) {
    std::uint64_t word = 0;
    std::memcpy(&word, stripe.data(), sizeof(word));
    lane = absorb_word(lane, word ^ (word >> 32U));
    stripe.remove_prefix(sizeof(word));
  }
}

}  // namespace

std::uint64_t digest_of(std::string_view bytes, std::uint64_t seed) {
  std::uint64_t total = absorb_word(seed, bytes.size());
  DigestLanes lanes{total, total + 1, total + 2, total + 3};
  for (; bytes.size() >= sizeof(lanes); bytes.remove_prefix(sizeof(lanes)))
    absorb_stripe(lanes, bytes);
  std::array<char, sizeof(lanes)> last{};
  bytes.copy(last.data(), last.size());
  absorb_stripe(lanes, {last.data(), last.size()});
  for (const std::uint64_t lane : lanes) {
    total = absorb_word(total, lane);
    total ^= total >> 32U;
  }
  return total;
}

}  // namespace monarch::quorum
