#pragma once

#include "monarch/actor/environment.h"
#include "monarch/base/limits.h"
#include "monarch/wire/members.h"

namespace monarch::actor {

/// The context holds what the state machines of one proc have in common, and routes their messages.
struct NodeContext {
  Environment& environment;
  ProcId self;
  IdSource ids;
  Limits limits;

  /// Whether procs there are reached by a link of this proc's, and not through a gateway. That
  /// includes the procs of other controllers on the controller's machine.
  bool is_near(HostId host) const {
    return host == self.host || (index_of(host) == 0 && index_of(self.host) == 0);
  }
  /// Whether one message to the gateway stands for those to the members.
  bool needs_cast(const Members& members) const {
    if (index_of(self.host) != 0 && !of_one_job(members.host, self.host)) return false;
    return members.count() > 1 && (members.per_host != 0 || !is_near(members.host));
  }

  /// Delivers once. What one proc sends to one inbox keeps its order, by either method.
  void transmit(const ProcId& to, Message message) const;
  /// Gives each member a copy with its position as the rank.
  void transmit(const Members& to, const Message& message) const;
  /// Sends a request to the agents of the whole mesh, whatever the view.
  void tell_agents(const Members& procs, const control::ToAgent& request) const;
  /// From now on, the controller is asked for a new worker when one of these hosts is lost.
  void keep_hosts_of(const Members& members) const;
};

/// Makes a message that is a request for a gateway itself.
Message for_gateway(const control::ToGateway& request);

}  // namespace monarch::actor
