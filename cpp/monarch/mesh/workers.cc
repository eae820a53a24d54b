#include "monarch/mesh/workers.h"

#include <algorithm>

#include "monarch/io/process.h"
#include "monarch/wire/codec.h"

namespace monarch {

Workers::Workers(io::EventLoop& loop, supervision::Node& node, std::string host_program)
    : node_(node),
      host_program_(std::move(host_program)),
      exit_probe_timer_(loop, [this] { release_unanswered(); }) {}

Members Workers::reserve(Index count, const control::GatewaySetup& setup) {
  const actor::NodeContext& context = node_.context;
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
    gateway.commands = {
        {host_program_, {host_program_, "gateway"}, io::environment_variables(), "/"}};
    gateway.limits = context.limits;
    gateway.setup = encode(setup);
    gateway.owner = context.self;
    gateway.procs = Members::only({gateway_of(context.self.host), kRootInbox});
    context.environment.tell_agent(gateway);
  }
  const HostIndex first = std::exchange(next_, next_ + count);
  return *(attached_[first] = std::make_shared<Members>(
               Members::gateways(context.self.host, {{"hosts"}, {first, {count}, {1}}})));
}

void Workers::attach(const Members& hosts, control::Group group, const Key& key) {
  group.first = hosts.host_indices().first();
  group.count = static_cast<HostIndex>(hosts.count());
  group.key_fingerprint = key.fingerprint;
  for (Duration* timeout : {&group.liveness_timeout, &group.attach_timeout}) {
    *timeout = std::clamp<Duration>(*timeout, std::chrono::milliseconds(1), std::chrono::years(10));
  }
  if (group.spares >= group.count) throw Error(Code::invalid_argument, "all hosts are spares");
  tell_gateway(control::Attach{std::move(group), key});
}

std::shared_ptr<actor::Call> Workers::end(const Members& hosts, bool retire,
                                          const std::string& reason) {
  auto call = std::make_shared<actor::Call>(actor::Call{.id = node_.context.ids.next<CallId>()});
  const auto view = std::make_shared<Members>(hosts);
  const auto finish = [this, call] {
    call->done = true;
    node_.context.environment.notify(signal_of(call->id));
  };
  const auto let_go = [=, this] {
    release(*view, {.report = "its hosts were let go: " + reason});
    // The gateway answers behind the news of their end, so a later call to them fails at once.
    const auto own = Members::only({gateway_of(node_.context.self.host), kRootInbox});
    node_.outbox.survey(std::make_shared<Members>(own), {.header = {.kind = Kind::probe}}, finish);
  };
  const auto flush = [=, this] {
    node_.outbox.survey(view, actor::for_gateway(control::FlushOutput{}), [=, this] {
      if (retire) {
        node_.outbox.survey(view, actor::for_gateway(control::Retire{}), let_go);
      } else {
        let_go();
      }
    });
  };
  node_.owned.stop(node_.owned.procs_on(hosts), node_.stop_request(reason), flush);
  give_up(hosts.host_indices(), {.report = reason});
  return call;
}

void Workers::release(const Members& hosts, const Failure& why) {
  attached_.erase(hosts.host_indices().first());
  node_.vacancies = node_.vacancies.without(hosts.host_indices());
  tell_gateway(control::Release{hosts.host_indices(), why});
}

void Workers::refill(HostIndex host, const std::string& address) {
  node_.vacancies = node_.vacancies.without(Ranges::only(host));
  tell_gateway(control::Refill{host, address});
}

void Workers::give_up(const Ranges& hosts, const Failure& why) {
  const Ranges vacant = node_.vacancies.within(hosts);
  node_.vacancies = node_.vacancies.without(vacant);
  if (!vacant.empty()) tell_gateway(control::Release{vacant, why});
}

void Workers::release_the_silent(Duration timeout) {
  give_up({0, kHostsMax}, {.report = "the controller has ended"});
  for (const auto& [first, hosts] : attached_) {
    exit_probes_.push_back(node_.outbox.survey(hosts, {.header = {.kind = Kind::probe}})->id);
  }
  exit_probe_timer_.fire_by(Clock::now() + timeout);
}

void Workers::release_unanswered() {
  Ranges silent;
  for (const CallId call : std::exchange(exit_probes_, {})) {
    const auto [hosts, positions] = node_.outbox.unanswered(call);
    for (const auto [begin, end] : positions.spans()) {
      const HostIndex first = hosts->host_indices().first();
      silent.add(first + begin, first + end);
    }
  }
  if (silent.empty()) return;
  node_.context.environment.warn(
      text("exiting without ", silent.count(), " hosts that do not answer"));
  tell_gateway(control::Release{silent, {.report = "the controller has ended"}});
}

void Workers::ask_all(const control::ToAgent& request, const std::function<void()>& then) {
  const auto remaining = std::make_shared<std::size_t>(1);
  const auto count_down = [remaining, then] {
    if (--*remaining == 0) then();
  };
  for (const auto& [first, hosts] : attached_) {
    const Ranges served = hosts->host_indices().without(node_.vacancies);
    for (const auto [begin, end] : served.spans()) {
      ++*remaining;
      const Shape run = hosts->view.select("hosts", begin - first, end - first, 1);
      node_.outbox.survey(std::make_shared<Members>(hosts->with_view(run)),
                          actor::for_gateway(request), count_down);
    }
  }
  count_down();
}

void Workers::tell_gateway(const control::ToGateway& request) const {
  node_.context.transmit(gateway_of(node_.context.self.host), actor::for_gateway(request));
}

}  // namespace monarch
