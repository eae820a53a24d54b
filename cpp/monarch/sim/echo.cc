#include "monarch/sim/echo.h"

#include "monarch/base/check.h"
#include "monarch/sim/cluster.h"

namespace monarch::sim {
namespace {

using namespace std::chrono_literals;

constexpr Index kProcsPerHost = 8;

class Echo final : public Cluster::Program {
  void started(Proc& /*proc*/) override {}
  void signalled(Proc& proc, Signal signal) override {
    const InboxId inbox{static_cast<std::uint64_t>(signal)};
    if (proc.id.mesh == kControllerMesh) return;
    while (auto mail = proc.node.inboxes.take(inbox)) {
      const Header& header = mail->message.header;
      if (header.kind != Kind::request) continue;
      proc.node.outbox.reply(inbox, {mail->from, header.call, {}, header.rank}, Status::value,
                             mail->message.body);
    }
  }
};

}  // namespace

CallCost measure_mesh_wide_call(std::uint32_t hosts, Duration message_cost) {
  Echo program;
  Cluster cluster(0, {}, program, {.jitter = false, .message_cost = message_cost});
  Timeline& time = cluster.time;
  Proc& controller = cluster.start_controller();
  supervision::Node& node = controller.node;
  Members actors = node.spawn_procs(kRootInbox, cluster.attach(hosts),
                                    Extent({"hosts", "gpus"}, {hosts, kProcsPerHost}), {});
  actors.inbox = node.owned.spawn_actors(kRootInbox, "echo", "Echo", actors, {});
  const auto call_all = [&] {
    const auto call = node.outbox.call(actor::Recipients::all(std::make_shared<Members>(actors)),
                                       {.body = Buffer::copy_of("the same for all")});
    MONARCH_CHECK(time.run_until(1min, [&] { return call->done; }) && !call->failure);
    return call;
  };
  call_all();
  time.run_until(20ms, [] { return false; });  // for the last acknowledgements

  const Gateway& gateway = *cluster.gateways(0)[0];
  const auto [start, sent, packets] =
      std::tuple(time.now(), controller.messages_sent, gateway.packets_sent);
  const auto call = call_all();
  CallCost cost{time.now() - start, controller.messages_sent - sent, gateway.packets_sent - packets,
                call->replied(), call->replies.size()};
  for (std::size_t machine = 0; machine < cluster.machines(); ++machine) {
    const auto links = cluster.gateways(machine)[0]->protocol.neighbours().count();
    cost.links_max = std::max<std::uint64_t>(cost.links_max, links);
  }
  return cost;
}

}  // namespace monarch::sim
