#include "monarch/cluster/routes.h"

namespace monarch::cluster {
namespace {

PeerLiveness::Duty duty_towards_child(const MembershipLog& membership,
                                      const HostIncarnation& child) {
  if (!membership.is_untouched(child)) return PeerLiveness::Duty::watch;
  return membership.is_forwarder(child.host) ? PeerLiveness::Duty::attach
                                             : PeerLiveness::Duty::open;
}

// `responsible` is false below a suspect, which still answers for its children while it lives.
void descend(Routes& routes, const MembershipLog& membership, HostIndex host, bool responsible,
             const Routes::Reach& reach) {
  for (const auto& [child, subtree] : membership.branches(host)) {
    if (subtree.without(membership.dead()).empty()) continue;
    const bool is_forwarder = membership.is_forwarder(child);
    if (const auto incarnation = membership.incarnation(child)) {
      const auto duty =
          responsible ? duty_towards_child(membership, *incarnation) : PeerLiveness::Duty::none;
      const bool takes_all = reach(*incarnation, duty) && is_forwarder;
      routes.down.push_back({takes_all ? subtree : Ranges::only(child), {*incarnation, true}});
      if (takes_all) continue;
    }
    descend(routes, membership, child, responsible && !is_forwarder, reach);
  }
}

}  // namespace

Routes Routes::plan(const MembershipLog& membership, HostIndex self, const Reach& reach,
                    const Health& health) {
  Routes routes{.ancestors = membership.ancestors(self)};
  if (membership.is_forwarder(self)) descend(routes, membership, self, true, reach);
  for (const HostIndex above : routes.ancestors) {
    if (!membership.is_forwarder(above)) continue;
    const LinkId link{*membership.incarnation(above), false};
    const auto healthy = health(link);
    if (healthy == true || (healthy && !routes.up)) routes.up = link;
    if (healthy == true) break;
  }
  return routes;
}

}  // namespace monarch::cluster
