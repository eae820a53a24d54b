#pragma once

#include <utility>
#include <vector>

#include "monarch/base/recent.h"
#include "monarch/wire/failure.h"
#include "monarch/wire/members.h"

namespace monarch::actor {

/// The tombstones record the inboxes, procs and hosts that this proc knows to have ended for good.
/// What it has forgotten, it is told again when it next sends there.
class Tombstones {
 public:
  /// Positions in a view. The failure is valid until the next change.
  using Run = std::pair<Ranges::Span, const Failure*>;

  void close(const Address& inbox, const Failure& why) {
    inboxes_.remember({inbox.inbox, inbox.proc}, why);
  }
  void lose(const ProcId& proc, const Failure& why) { procs_.remember(proc, why); }
  void lose(const HostLoss& loss) { hosts_.push_back(loss); }
  /// Forgets the failures of a proc's actors, which its replacement rebuilds.
  void revive(const ProcId& proc);

  const Failure* why(const ProcId& proc) const;
  const Failure* why(const Address& inbox) const;
  /// These take time in proportion to the number that have ended, and not to the size of the view.
  /// Runs may overlap.
  std::vector<Run> lost_procs(const Members& members) const;
  std::vector<Run> closed_or_lost(const Members& members) const;

 private:
  Recent<std::pair<InboxId, ProcId>, Failure> inboxes_;
  Recent<ProcId, Failure> procs_;
  std::vector<HostLoss> hosts_;
};

}  // namespace monarch::actor
