#include "monarch/mesh/workers.h"

#include <algorithm>

#include "monarch/io/process.h"
#include "monarch/wire/codec.h"

namespace monarch {

Members Workers::reserve(Index count, const control::GatewaySetup& setup) {
  const Surroundings& around = node_.around;
  if (host_program_.empty()) {
    throw Error(Code::unreachable,
                "only the controller's process can attach workers: attach them "
                "there, and send the host mesh to this actor");
  }
  if (count < 1 || count > kHostsMax - next_) {
    throw Error(Code::invalid_argument, "a job takes 1 to ", kHostsMax - 1, " workers in all, not ",
                count);
  }
  if (next_ == 1) {
    control::SpawnProcs gateway;
    gateway.name = "gateway";
    gateway.commands = {{host_program_, {host_program_, "gateway"}, environment_variables(), "/"}};
    gateway.limits = around.limits;
    gateway.setup = encode(setup);
    gateway.owner = around.self;
    gateway.procs = Members::only({gateway_of(around.self.host), kRootInbox});
    around.environment.tell_agent(gateway);
  }
  const HostIndex first = std::exchange(next_, next_ + count);
  return Members::gateways(around.self.host, {{"hosts"}, {first, {count}, {1}}});
}

void Workers::attach(const Members& hosts, control::Group group, const Key& key) {
  group.first = hosts.host_indices().first();
  group.count = static_cast<HostIndex>(hosts.count());
  group.via = via_;
  for (Duration* timeout : {&group.liveness_timeout, &group.attach_timeout}) {
    *timeout = std::clamp<Duration>(*timeout, std::chrono::milliseconds(1), std::chrono::years(10));
  }
  if (group.spares >= group.count) throw Error(Code::invalid_argument, "all hosts are spares");
  attached_[group.first] = std::make_shared<Members>(hosts);
  tell_gateway(control::Attach{std::move(group), key});
}

std::shared_ptr<Call> Workers::end(const Members& hosts, const std::vector<Members>& procs,
                                   bool retire, const std::string& reason) {
  auto call = std::make_shared<Call>(Call{.id = node_.around.ids.next<CallId>()});
  const auto view = std::make_shared<Members>(hosts);
  const auto finish = [this, call] {
    call->done = true;
    node_.around.environment.notify(signal_of(call->id));
  };
  const auto let_go = [=, this] {
    release(*view, {.report = "its hosts were let go: " + reason});
    // The gateway answers behind the news of their end, so a later call to them fails at once.
    const auto own = Members::only({gateway_of(node_.around.self.host), kRootInbox});
    node_.outbox.survey(std::make_shared<Members>(own), {.header = {.kind = Kind::probe}}, finish);
  };
  const auto flush = [=, this] {
    node_.outbox.survey(view, for_gateway(control::FlushOutput{}), [=, this] {
      retire ? void(node_.outbox.survey(view, for_gateway(control::Retire{}), let_go)) : let_go();
    });
  };
  std::vector<OwnedId> ids(procs.size());
  std::ranges::transform(procs, ids.begin(), owned_id);
  node_.owned.stop(ids, node_.stop_request(reason), flush);
  return call;
}

void Workers::release(const Members& hosts, const Failure& why) {
  attached_.erase(hosts.host_indices().first());
  tell_gateway(control::Release{hosts.host_indices(), why});
}

void Workers::ask_all(const control::ToAgent& request, std::function<void()> then) {
  if (attached_.empty()) return then();
  const auto remaining = std::make_shared<std::size_t>(attached_.size());
  for (const auto& [first, hosts] : attached_) {
    node_.outbox.survey(hosts, for_gateway(request), [remaining, then] {
      if (--*remaining == 0) then();
    });
  }
}

void Workers::tell_gateway(const control::ToGateway& request) const {
  node_.around.transmit(gateway_of(node_.around.self.host), for_gateway(request));
}

}  // namespace monarch
