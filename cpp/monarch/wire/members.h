#pragma once

#include <optional>

#include "monarch/base/ids.h"
#include "monarch/base/ranges.h"
#include "monarch/shape/shape.h"

namespace monarch {

/// The members are one inbox on each proc of a view of a proc mesh. Its size does not depend on
/// their number.
///
/// Ranks fill one host after the other, and every view keeps their order. So the members on a run
/// of hosts are a run of positions, which is what lets a cast name them without listing them.
struct Members {
  HostId host{};  // of all of them, or with `per_host`, any host of their job
  MeshId mesh{};
  Shape view;
  InboxId inbox = kRootInbox;
  bool restartable = false;
  std::uint32_t per_host = 0;  // 0 for a mesh on one host
  Slice hosts;                 // with `per_host`: those of the whole mesh

  static Members only(const Address& address) {
    return {address.proc.host, address.proc.mesh, {{}, {address.proc.rank, {}, {}}}, address.inbox};
  }
  /// A mesh of hosts, which is that of their gateways. The ranks of `hosts` are their indices.
  static Members gateways(HostId job, Shape hosts);
  /// The hosts of the whole mesh, whatever the view.
  Members gateways() const;

  Members with_view(Shape other) const {
    return {host, mesh, std::move(other), inbox, restartable, per_host, hosts};
  }
  Index count() const { return view.slice().count(); }
  Address at(Index position) const { return {proc(view.slice().get(position)), inbox}; }
  std::optional<Index> position(const ProcId& member) const;
  /// The positions of the members on these hosts.
  Ranges on(const Ranges& some_hosts) const;
  /// The hosts that hold a member. Linear in their number only if the view skips some.
  Ranges host_indices() const;

  bool operator==(const Members&) const = default;
  MONARCH_FIELDS(host, mesh, view, inbox, restartable, per_host, hosts)

 private:
  ProcId proc(Index rank) const {
    return {per_host == 0 ? host : host_at(host, hosts.get(rank / per_host)), mesh,
            static_cast<std::uint32_t>(rank)};
  }
  Index first_from(HostIndex index) const;
};

}  // namespace monarch
