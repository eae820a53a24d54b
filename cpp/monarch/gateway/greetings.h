#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "monarch/wire/cluster.h"
#include "monarch/wire/codec.h"

// The first thing that each side of a link says, once it has proved the key.
namespace monarch::gateway {

template <class Rest>
std::string encode_greeting(const std::string& language, const Rest& rest) {
  return encode(cluster::Versions{kWireVersion, language}) + encode(rest);
}

/// Throws `Error`, naming both sides' versions if they differ. `peer` is what to call the sender.
template <class Rest>
Rest decode_greeting(std::string_view bytes, const std::string& language, std::string_view peer,
                     std::string_view self) {
  Reader reader(bytes);
  const auto theirs = reader.get<cluster::Versions>();
  if (theirs == cluster::Versions{kWireVersion, language}) return reader.get<Rest>();
  throw Error(Code::protocol, peer, " runs ", theirs.language, " with version ", theirs.wire,
              " of the protocol, and ", self, " ", language, " with version ", kWireVersion,
              ": use the same Python and the same monarch-cpp on every host");
}

}  // namespace monarch::gateway
