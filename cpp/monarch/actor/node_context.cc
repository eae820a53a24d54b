#include "monarch/actor/node_context.h"

#include "monarch/wire/codec.h"

namespace monarch::actor {
namespace {

// A controller's host has a gateway for each job whose meshes it has been handed.
ProcId gateway_to(const ProcId& self, HostId host) {
  return gateway_of(index_of(self.host) == 0 ? host_at(host, 0) : self.host);
}

}  // namespace

void NodeContext::transmit(const ProcId& to, Message message) const {
  if (is_near(to.host)) return environment.transmit(to, std::move(message));
  environment.transmit(gateway_to(self, to.host), via_gateway(to, std::move(message)));
}

void NodeContext::transmit(const Members& to, const Message& message) const {
  const auto to_position = [&](Index position) {
    Message copy = message;
    copy.header.rank += static_cast<std::uint32_t>(position);
    if (to.count() > 1) copy.header.flags |= kSharedBody;
    transmit(to.at(position).proc, std::move(copy));
  };
  if (!needs_cast(to)) {
    for (Index i = 0; i < to.count(); ++i) to_position(i);
    return;
  }
  // The gateway leaves out this host, where its copy could be overtaken by a direct message.
  const Ranges here = to.on(Ranges::only(index_of(self.host)));
  for (const auto [begin, end] : here.spans()) {
    for (Index i = begin; i < end; ++i) to_position(i);
  }
  if (here.count() == to.count()) return;
  Message cast = via_gateway(to, message);
  cast.header.flags |= kSharedBody;
  environment.transmit(gateway_to(self, to.host), std::move(cast));
}

void NodeContext::tell_agents(const Members& procs, const control::ToAgent& request) const {
  if (procs.per_host == 0 && procs.host == self.host) return environment.tell_agent(request);
  transmit(procs.gateways(), for_gateway(request));
}

void NodeContext::keep_hosts_of(const Members& members) const {
  const Ranges hosts = members.host_indices().without(Ranges::only(0));
  if (hosts.empty()) return;
  transmit(gateway_of(host_at(members.host, 0)), for_gateway(control::Keep{hosts}));
}

Message for_gateway(const control::ToGateway& request) {
  return {.header = {.kind = Kind::control}, .body = Buffer::copy_of(encode(request))};
}

}  // namespace monarch::actor
