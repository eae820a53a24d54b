#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "monarch/cluster/membership_log.h"
#include "monarch/cluster/peer_liveness.h"

namespace monarch::cluster {

/// The routes say on which link one host sends what goes along the tree. They lead around dead
/// hosts, and around suspects as far as the hosts beyond them answer.
struct Routes {
  struct Down {
    Ranges hosts;
    LinkId link;
  };
  /// Makes sure that there is a link to the incarnation, and returns false if the peer is suspect.
  using Reach = std::function<bool(const HostIncarnation&, PeerLiveness::Duty)>;
  /// Whether the peer is healthy, or nothing if there is no such link.
  using Health = std::function<std::optional<bool>(const LinkId&)>;

  static Routes plan(const MembershipLog& membership, HostIndex self, const Reach& reach,
                     const Health& health);

  std::vector<Down> down;
  std::optional<LinkId> up;  // for all other hosts
  std::vector<HostIndex> ancestors;
};

}  // namespace monarch::cluster
