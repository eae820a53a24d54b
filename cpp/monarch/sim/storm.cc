#include "monarch/sim/storm.h"

#include "monarch/sim/cluster.h"
#include "monarch/wire/codec.h"

namespace monarch::sim {
namespace {

using namespace std::chrono_literals;

constexpr Index kStormProcsPerHost = 8;
constexpr std::int64_t kCasts = 8;

class Counter final : public Cluster::Program {
 public:
  std::vector<std::int64_t> next;  // by rank. Negative once it is out of step

 private:
  void started(Proc& /*proc*/) override {}
  void signalled(Proc& proc, Signal signal) override {
    if (proc.id.mesh == kControllerMesh) return;
    while (auto mail = proc.node.inboxes.take(InboxId{static_cast<std::uint64_t>(signal)})) {
      if (mail->message.header.kind == Kind::stop) return;
      if (mail->message.header.kind != Kind::request) continue;
      std::int64_t& expected = next[proc.id.rank];
      expected = decode<std::int64_t>(mail->message.body.view()) == expected ? expected + 1 : -1;
    }
  }
};

}  // namespace

StormDamage cast_through_a_storm(std::uint64_t seed, std::uint32_t hosts) {
  Counter program;
  program.next.resize(hosts * kStormProcsPerHost);
  Cluster cluster(seed, {}, program);
  Timeline& time = cluster.time;
  const auto run = [&](Duration duration) { time.run_until(duration, [] { return false; }); };
  supervision::Node& node = cluster.start_controller().node;
  Members actors = node.spawn_procs(kRootInbox, cluster.attach(hosts),
                                    Extent({"hosts", "gpus"}, {hosts, kStormProcsPerHost}), {});
  actors.inbox = node.owned.spawn_actors(kRootInbox, "counters", "Counter", actors, {});
  run(2s);

  const auto tops = cluster.membership().branches(0);
  const Duration long_enough = 2 * Cluster::kLivenessTimeout;
  for (std::int64_t number = 0; number < kCasts; ++number) {
    node.outbox.post(actor::Recipients::all(std::make_shared<Members>(actors)),
                     {.body = Buffer::copy_of(encode(number))});
    run(time.jitter(30ms));
    for (std::size_t machine = 0; machine <= hosts; ++machine)
      cluster.gateways(machine)[0]->reset_connections(20);
    if (number == 1) cluster.crash(tops[0].host);
    if (number == 2) cluster.partition({tops[1].host, tops[1].host + 3}, long_enough);
    if (number == 3) cluster.pause(tops[2].host, long_enough);
    if (number == 4) cluster.partition(tops[3].subtree, Cluster::kLivenessTimeout / 4);
    if (number == 5) cluster.pause(tops[4].host, Cluster::kLivenessTimeout / 4);
  }
  run(long_enough + Cluster::kLivenessTimeout);

  StormDamage damage{.hosts_struck = 5, .hosts_lost = cluster.membership().dead().count()};
  for (const auto& proc : cluster.living()) {
    if (proc->id.mesh == kControllerMesh) continue;
    ++damage.survivors;
    damage.out_of_step += program.next[proc->id.rank] == kCasts ? 0 : 1;
  }
  return damage;
}

}  // namespace monarch::sim
