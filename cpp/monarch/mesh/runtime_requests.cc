// What a `Runtime` asks of agents: pre-emption, signals, inspections and output.

#include "monarch/mesh/runtime.h"
#include "monarch/wire/codec.h"

namespace monarch {
namespace {

using namespace std::chrono_literals;

constexpr Duration kCatchUpTimeout = 100ms;

}  // namespace

std::shared_ptr<actor::Call> Runtime::preempt(int signal) {
  const Access node = lock();
  allow_for_preemption(node->context.limits.preemption_grace);
  const control::Preempt request{node->context.ids.next<CallId>(), signal};
  auto call = agents_.expect(self_.host, request.call);
  agents_.send_if_connected(self_.host, control::Preempt{kNoCall, signal});
  workers_.ask_all(request, [this, request] { agents_.send_if_connected(self_.host, request); });
  return call;
}

void Runtime::ready_to_leave(bool cleans_up) {
  const Access access = lock();
  agents_.send_if_connected(self_.host, control::Ready{cleans_up});
}

// The agents' deadline comes first, since they name those that miss it.
void Runtime::allow_for_preemption(Duration grace) {
  Limits& limits = node_.context.limits;
  for (Duration* timeout : {&limits.cleanup_timeout, &limits.exit_timeout}) {
    *timeout = std::max(*timeout, grace + 1s);
  }
}

Members Runtime::this_host() const {
  return Members::gateways(self_.host, {{}, {index_of(self_.host), {}, {}}});
}

std::shared_ptr<actor::Call> Runtime::signal_procs(const Members& procs, int signal) {
  if (!of_one_job(procs.host, self_.host)) {
    throw Error(Code::invalid_argument, "these procs belong to another controller");
  }
  const Access node = lock();
  const control::SignalProcs request{node->context.ids.next<CallId>(), procs, signal};
  if (procs.per_host == 0 && procs.host == self_.host) {
    const auto call = agents_.expect(self_.host, request.call);
    agents_.send_if_connected(self_.host, request);
    return call;
  }
  return node->outbox.survey(std::make_shared<Members>(procs.gateways()),
                             actor::for_gateway(request));
}

std::shared_ptr<actor::Call> Runtime::inspect(HostId job, Ranges::Span hosts,
                                              control::Inspect request) {
  const Access node = lock();
  if (hosts.begin != 0) {
    const Shape run{{"hosts"}, {hosts.begin, {hosts.end - hosts.begin}, {1}}};
    return node->outbox.survey(std::make_shared<Members>(Members::gateways(job, run)),
                               actor::for_gateway(request));
  }
  request.call = node->context.ids.next<CallId>();
  agents_.send(host_at(job, 0), request);
  return agents_.expect(host_at(job, 0), request.call);
}

std::shared_ptr<actor::Call> Runtime::list_workers(HostId job) {
  const auto gateway = Members::only({gateway_of(host_at(job, 0)), kRootInbox});
  return lock()->outbox.survey(std::make_shared<Members>(gateway),
                               actor::for_gateway(control::ListWorkers{}));
}

void Runtime::merge_lines(const Members& procs, Duration window) {
  lock()->context.tell_agents(procs, control::MergeLines{procs.mesh, window});
}

// Other hosts' output passes through this host's agent, so that is asked last.
std::shared_ptr<actor::Call> Runtime::flush_output(bool ends_merging_windows) {
  const Access node = lock();
  const control::FlushOutput request{node->context.ids.next<CallId>(), ends_merging_windows};
  if (!output_) return std::make_shared<actor::Call>(actor::Call{.id = request.call, .done = true});
  auto call = agents_.expect(self_.host, request.call);
  workers_.ask_all(request, [this, request] { agents_.send_if_connected(self_.host, request); });
  return call;
}

void Runtime::catch_up_on_output() {
  if (const Access access = lock(); agents_.awaits_answers()) return;
  const auto flush = flush_output(false);
  wait(signal_of(flush->id), {now() + kCatchUpTimeout},
       [&](supervision::Node&) { return flush->done; });
}

std::optional<control::Output> Runtime::next_output() {
  try {
    for (;;) {
      auto output = decode<control::Output>(io::read_packet(output_.get()).bytes);
      if (output.flushed == kNoCall) return output;
      const Access access = lock();
      agents_.answered(output.flushed);
    }
  } catch (const Error&) {
    return {};  // the agent has ended
  }
}

}  // namespace monarch
