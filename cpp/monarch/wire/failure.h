#pragma once

#include <cstdint>
#include <string>

#include "monarch/base/fields.h"

namespace monarch {

enum class Cause : std::uint8_t {
  stopped,        // on purpose: callers get an error, but no owner is told
  error,          // an actor failed in a live proc
  undeliverable,  // the same, because a message of its own came back
  never_started,
  died,
};

/// Why an actor or a proc takes no more messages.
struct Failure {
  Cause cause = Cause::stopped;
  std::string report;
  std::int32_t pid = 0;
  std::int32_t signal = 0;      // 0 unless killed by one
  std::int32_t exit_code = -1;  // -1 unless it exited

  MONARCH_FIELDS(cause, report, pid, signal, exit_code)
};

}  // namespace monarch
