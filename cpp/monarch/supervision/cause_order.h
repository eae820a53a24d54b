#pragma once

#include <deque>
#include <optional>
#include <set>
#include <vector>

#include "monarch/actor/inboxes.h"

namespace monarch {

/// Puts first causes first. When a proc dies, its peers in a collective fail at once, and their
/// notices can outrun the agent's, which has to reap it first. So a notice of failure waits a
/// moment, and then for as long as some proc is known to be dying.
class CauseOrder {
 public:
  static constexpr Duration kWaitMin = std::chrono::milliseconds(10);
  static constexpr Duration kWaitMax = std::chrono::seconds(2);

  explicit CauseOrder(Environment& environment) : environment_(environment) {}

  /// For a `failed`, and for a `finished` or `returned`, which must not pass one.
  void add(Delivery notice);
  /// The next notice that has waited long enough.
  std::optional<Delivery> take();

  /// `proc` has closed its links, so `proc_lost` is about to follow. For a gateway it only may.
  void suspect(const ProcId& proc);
  /// Gives up what `proc` sent before it died.
  std::vector<Delivery> proc_lost(const ProcId& proc);

  void host_lost() { host_suspect_until_ = {}; }
  const std::set<ProcId>& suspects() const { return dying_; }

 private:
  struct Held {
    Delivery notice;
    Instant since;
  };

  Environment& environment_;
  std::deque<Held> held_;
  std::set<ProcId> dying_;
  Instant host_suspect_until_;
};

}  // namespace monarch
