#pragma once

#include <string>

#include "monarch/base/fields.h"

namespace monarch {

/// A key is the shared secret by which a controller and its workers authenticate each other.
struct Key {
  std::string secret;       // 32 bytes
  std::string fingerprint;  // public: it names the key in a handshake and in messages
  std::string origin;       // where the user would find it

  MONARCH_FIELDS(secret, fingerprint, origin)
};

}  // namespace monarch
