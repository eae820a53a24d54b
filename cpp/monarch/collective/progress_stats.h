#pragma once

#include <map>

#include "monarch/collective/operation.h"
#include "monarch/telemetry/json.h"

namespace monarch::collective {

/// These stats say how far one rank has come, and how much of its time it waits. Beside the other
/// ranks', that shows who is missing from a collective and who is slow.
class ProgressStats {
 public:
  void began(const Operation& operation);
  void ended(const Operation& operation);
  void describe(telemetry::Json& out) const;

 private:
  struct Open {
    const Operation* operation;
    Instant since;
  };

  std::map<std::uint64_t, Open> open_;  // by id
  std::uint64_t collectives_ = 0;       // that have begun
  Instant last_end_;
  // Sums in which each collective counts a little more than the one before.
  Duration inside_{};
  Duration between_{};
};

}  // namespace monarch::collective
