#include "monarch/cluster/routes.h"

namespace monarch::cluster {
namespace {

Vigil::Duty duty_towards_child(const Roster& roster, const Seat& child) {
  if (!roster.is_untouched(child)) return Vigil::Duty::watch;
  return roster.relays(child.host) ? Vigil::Duty::attach : Vigil::Duty::open;
}

// `responsible` is false below a suspect, which still answers for its children while it lives.
void descend(Routes& routes, const Roster& roster, HostIndex host, bool responsible,
             const Routes::Reach& reach) {
  for (const auto& [child, subtree] : roster.branches(host)) {
    if (subtree.without(roster.dead()).empty()) continue;
    const bool relays = roster.relays(child);
    if (const auto seat = roster.seat(child)) {
      const auto duty = responsible ? duty_towards_child(roster, *seat) : Vigil::Duty::none;
      const bool takes_all = reach(*seat, duty) && relays;
      routes.down.push_back({takes_all ? subtree : Ranges::only(child), {*seat, true}});
      if (takes_all) continue;
    }
    descend(routes, roster, child, responsible && !relays, reach);
  }
}

}  // namespace

Routes Routes::plan(const Roster& roster, HostIndex self, const Reach& reach,
                    const Health& health) {
  Routes routes{.ancestors = roster.ancestors(self)};
  if (roster.relays(self)) descend(routes, roster, self, true, reach);
  for (const HostIndex above : routes.ancestors) {
    if (!roster.relays(above)) continue;
    const LinkId link{*roster.seat(above), false};
    const auto healthy = health(link);
    if (healthy == true || (healthy && !routes.up)) routes.up = link;
    if (healthy == true) break;
  }
  return routes;
}

}  // namespace monarch::cluster
