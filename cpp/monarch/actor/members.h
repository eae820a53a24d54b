#pragma once

#include <optional>

#include "monarch/base/ids.h"
#include "monarch/shape/shape.h"

namespace monarch {

/// One inbox on each proc of a view of a proc mesh. Its size does not depend on their number.
struct Members {
  HostId host{};
  MeshId mesh{};
  Shape view;
  InboxId inbox = kRootInbox;
  bool restartable = false;

  static Members only(const Address& address) {
    return {address.proc.host, address.proc.mesh, {{}, {address.proc.rank, {}, {}}}, address.inbox};
  }

  Members with_view(Shape other) const {
    return {host, mesh, std::move(other), inbox, restartable};
  }
  Index count() const { return view.slice().count(); }
  Address at(Index position) const {
    return {{host, mesh, static_cast<std::uint32_t>(view.slice().get(position))}, inbox};
  }
  std::optional<Index> position(const ProcId& proc) const {
    if (proc.host != host || proc.mesh != mesh) return {};
    return view.slice().position(proc.rank);
  }
};

}  // namespace monarch
