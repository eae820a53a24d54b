#pragma once

#include <cstdint>
#include <string_view>

namespace monarch::quorum {

/// Returns a checksum of `bytes`, at about the speed at which memory is read. Replicas compare
/// their states by it. It is not cryptographic, and may change between releases, so never store it.
std::uint64_t digest_of(std::string_view bytes, std::uint64_t seed);

}  // namespace monarch::quorum
