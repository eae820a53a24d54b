// A proc with calls and meshes of its own, whose peers send it well-formed nonsense.

#include "monarch/supervision/node.h"

#include "invent.h"

namespace monarch {
namespace {

class Void final : public actor::Environment {
 public:
  Instant time;

 private:
  Instant now() override { return time; }
  void transmit(const ProcId&, Message) override {}
  void notify(Signal) override {}
  void tick_by(Instant) override {}
  void tell_agent(const control::ToAgent&) override {}
  void show_activity(InboxId, std::string_view, std::string_view) override {}
  void forget_activity(InboxId) override {}
  void warn(const std::string&) override {}
};

}  // namespace

void fuzz(Input& input) {
  Inventor invent(input);
  Void world;
  supervision::Node node(world, {HostId{}, kControllerMesh, 0}, IdSource(0),
                         {.mailbox_bytes = 300});
  Members actors =
      node.spawn_procs(kRootInbox, Members::gateways({}, {{"hosts"}, {0, {3}, {1}}}),
                       Extent({"n"}, {6}), {.restart = {1, {}, {}, invent.get<bool>()}});
  actors.inbox = node.owned.spawn_actors(kRootInbox, "actors", "Actor", actors, {});
  const auto recipients = actor::Recipients::all(std::make_shared<Members>(actors));
  std::vector<std::shared_ptr<actor::Call>> calls{node.outbox.call(recipients, {})};
  while (!input.empty()) {
    const ProcId from = invent.get<bool>() ? actors.at(invent.below(6)).proc : invent.get<ProcId>();
    Message message{invent.get<Header>(),
                    invent.bytes_of<Failure, HostLoss, Route, SpawnInfo, StopRequest>()};
    if (invent.get<bool>()) message.header.inbox = actors.inbox;
    if (invent.get<bool>()) message.header.call = calls[invent.below(calls.size())]->id;
    if (invent.get<bool>())
      message = via_gateway(invent.get<bool>() ? from : invent.get<FarEnd>(), message);
    accepts([&] { node.receive(from, message); });
    if (invent.get<bool>()) calls.push_back(node.outbox.call(recipients, {}));
    if (invent.get<bool>()) node.inboxes.take(message.header.inbox);
    world.time += invent.get<Duration>();
    node.tick();
  }
  node.close({});
  for (const auto& call : calls) MONARCH_CHECK(call->done && call->replied() <= 6);
}

}  // namespace monarch
