#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "monarch/actor/inboxes.h"

namespace monarch::supervision {

/// This delays notices of failure, so that an owner hears of the root cause first. When a proc
/// dies, its peers in a collective fail at once, and their notices can outrun the agent's, which
/// has to reap it first. So a notice of failure waits a moment, and then for as long as some proc
/// is known to be dying. The loss of a host takes far longer to confirm, so while a host is
/// suspect, all such notices are held back until it has answered or is lost.
class CauseOrder {
 public:
  static constexpr Duration kWaitMin = std::chrono::milliseconds(10);
  static constexpr Duration kWaitMax = std::chrono::seconds(2);

  explicit CauseOrder(actor::Environment& environment) : environment_(environment) {}

  /// Queues a `failed` notice, or a `finished` or `returned` one, which must not overtake those.
  void add(actor::Delivery notice);
  /// Removes and returns the next notice, if it has waited long enough.
  std::optional<actor::Delivery> take();

  /// `proc` has closed its links, so `proc_lost` is about to follow.
  void suspect(const ProcId& proc) { dying_.insert(proc); }
  /// `host` may be dead. Holds all notices until it is lost, or at most for `duration`.
  void doubt(HostId host, Duration duration);
  void hosts_lost(const HostLoss& loss);
  /// Holds all notices while ranks are being ended to restart together, since that makes them fail.
  void set_regrouping(bool regrouping) { regrouping_ = regrouping; }
  /// Says whether notices are being held back. If so, a caller's news of a failed actor must be
  /// added too.
  bool holds_back();
  /// Removes and returns what `proc` sent before it died.
  std::vector<actor::Delivery> proc_lost(const ProcId& proc);

  const std::set<ProcId>& suspects() const { return dying_; }

 private:
  struct Held {
    actor::Delivery notice;
    Instant since;
  };

  actor::Environment& environment_;
  std::deque<Held> held_;
  std::set<ProcId> dying_;
  std::map<HostId, Instant> doubted_;
  bool regrouping_ = false;
};

}  // namespace monarch::supervision
