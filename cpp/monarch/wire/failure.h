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
  std::string summary;  // one line, which is alike for ranks that failed alike
  std::string host;
  std::int32_t pid = 0;
  std::int32_t signal = 0;      // 0 unless killed by one
  std::int32_t exit_code = -1;  // -1 unless it exited
  std::string last_output;
  /// The proc gets a replacement. With `Cause::stopped`, it was ended because another rank died.
  bool restarting = false;

  MONARCH_FIELDS(cause, report, summary, host, pid, signal, exit_code, last_output, restarting)
};

}  // namespace monarch
