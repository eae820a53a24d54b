#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "monarch/base/ids.h"
#include "monarch/io/fd.h"

namespace monarch::io {

/// A black box is the shared memory in which a proc keeps what its agent needs to explain its
/// death: what each actor is running, and behind that whatever a crash handler writes to the
/// descriptor.
class BlackBox {
 public:
  static Fd make_memory();
  explicit BlackBox(Fd memory);

  int fd() const { return memory_.get(); }

  // For the proc, under a lock. Actors beyond the slots, and the ends of long names, are left out.

  /// An empty `method` means that the actor is idle.
  void record(InboxId actor, std::string_view name, std::string_view method);
  void forget(InboxId actor);

  // For the agent. While the proc runs, a name may be torn.

  std::vector<std::string> running() const;
  std::string crash_text() const;

 private:
  using Slot = std::array<char, 128>;  // ends at a null
  using Slots = std::array<Slot, 64>;

  Slots& slots() const { return *reinterpret_cast<Slots*>(mapping_.data()); }

  Fd memory_;
  Mapping mapping_;
  std::array<InboxId, Slots().size()> holders_{};  // the root's id marks a free slot
};

}  // namespace monarch::io
