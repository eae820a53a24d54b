// A gateway, between a peer and procs that send it well-formed nonsense.

#include "monarch/cluster/gateway_protocol.h"

#include "invent.h"

namespace monarch {
namespace {

using namespace cluster;
using namespace std::chrono_literals;

class Void final : public GatewayEnvironment {
 public:
  Instant time;
  std::set<LinkId> dialling;
  std::map<LinkId, ResumableLink> connected;  // the peers' ends

 private:
  Instant now() override { return time; }
  void tick_by(Instant) override {}
  Buffer allocate(std::size_t size) override { return Buffer::allocate(size); }
  void dial(const LinkId& link, const std::string&, const Greeting&, Duration) override {
    dialling.insert(link);
  }
  void hang_up(const LinkId& link) override {
    dialling.erase(link);
    connected.erase(link);
  }
  bool has_room(const LinkId& link) override {
    MONARCH_CHECK(connected.contains(link));
    return true;
  }
  void write(const LinkId&, std::string_view) override {}
  void flush(const LinkId&) override {}
  void hand_over(const ProcId&, Message) override {}
  void tell_agent(control::ToAgent) override {}
  void use_key(HostIndex, const Key&) override {}
  void leave(const Failure&) override {}
  void retire() override {}
};

Buffer body(Inventor& invent) {
  return Buffer::copy_of(invent.bytes_of<control::ToGateway, std::vector<ProcId>>());
}

void from_peer(Inventor& invent, Void& environment, Neighbours& neighbours,
               const LinkItemHeader& item_header) {
  if (environment.connected.empty()) return;
  auto& [id, link] =
      *std::next(environment.connected.begin(), invent.below(environment.connected.size()));
  link.send({encode(item_header) + invent.bytes_of<Content>(), body(invent)}, 0);
  std::string bytes;
  while (link.write_next([&](std::string_view piece) { bytes += piece; })) {
  }
  neighbours.receive(LinkId(id), bytes);
}

}  // namespace

void fuzz(Input& input) {
  Inventor invent(input);
  Void environment;
  const HostIndex self = invent.below(4);
  GatewayProtocol protocol(environment, HostId{}, {self, self == 0 ? 0U : 1U}, 10s);
  Neighbours& neighbours = protocol.neighbours();
  neighbours.record(control::Group{1, 18, 0, "", 2, 10s, 10s});
  while (!input.empty()) {
    const ProcId proc{HostId{self}, MeshId{invent.get<bool>() ? 1U : 3U}, invent.below(2)};
    switch (invent.below(8)) {
      case 0: {
        const auto greeting = invent.get<Greeting>();
        const LinkId id{greeting.from, false};
        if (neighbours.admit(greeting).admission == Admission::admitted)
          environment.connected[id] = {};
        break;
      }
      case 1:
        for (const LinkId& id : std::exchange(environment.dialling, {})) {
          environment.connected[id] = {};
          neighbours.answered(
              id, invent.below(8) == 7 ? invent.get<Answer>() : Answer{Admission::admitted});
        }
        break;
      case 2:
        environment.time += invent.get<Duration>() / 4;
        protocol.tick();
        break;
      case 3: {
        Message message{invent.get<Header>(), {}, body(invent)};
        if (invent.get<bool>()) message = via_gateway(invent.get<FarEnd>(), message);
        accepts([&] { protocol.receive(proc, message); });
        break;
      }
      case 4:
        protocol.proc_lost(proc, invent.get<Failure>());
        break;
      default:
        from_peer(invent, environment, neighbours, invent.get<LinkItemHeader>());
    }
    protocol.run_pending();
  }
}

}  // namespace monarch
