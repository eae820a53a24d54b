// A gateway, between a peer and procs that send it well-formed nonsense.

#include "monarch/cluster/gateway_protocol.h"

#include "invent.h"

namespace monarch {
namespace {

using namespace cluster;
using namespace std::chrono_literals;

class Void final : public World {
 public:
  Instant time;
  std::set<LinkId> dialling;
  std::map<LinkId, Link> connected;  // the peers' ends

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

void from_peer(Inventor& invent, Void& world, Neighbours& neighbours, const Note& note) {
  if (world.connected.empty()) return;
  auto& [id, link] = *std::next(world.connected.begin(), invent.below(world.connected.size()));
  link.send({encode(note) + invent.bytes_of<Content>(), body(invent)}, 0);
  std::string bytes;
  while (link.write_next([&](std::string_view piece) { bytes += piece; })) {
  }
  neighbours.receive(LinkId(id), bytes);
}

}  // namespace

void fuzz(Input& input) {
  Inventor invent(input);
  Void world;
  const HostIndex self = invent.below(4);
  Exchange exchange(world, HostId{}, {self, self == 0 ? 0U : 1U}, 10s);
  Neighbours& neighbours = exchange.neighbours();
  neighbours.record(control::Group{1, 18, 0, "", 2, 10s, 10s});
  while (!input.empty()) {
    const ProcId proc{HostId{self}, MeshId{invent.get<bool>() ? 1U : 3U}, invent.below(2)};
    switch (invent.below(8)) {
      case 0: {
        const auto greeting = invent.get<Greeting>();
        const LinkId id{greeting.from, false};
        if (neighbours.admit(greeting).admission == Admission::admitted) world.connected[id] = {};
        break;
      }
      case 1:
        for (const LinkId& id : std::exchange(world.dialling, {})) {
          world.connected[id] = {};
          neighbours.answered(
              id, invent.below(8) == 7 ? invent.get<Answer>() : Answer{Admission::admitted});
        }
        break;
      case 2:
        world.time += invent.get<Duration>() / 4;
        exchange.tick();
        break;
      case 3: {
        Message message{invent.get<Header>(), {}, body(invent)};
        if (invent.get<bool>()) message = relayed(invent.get<FarEnd>(), message);
        accepts([&] { exchange.receive(proc, message); });
        break;
      }
      case 4:
        exchange.proc_lost(proc, invent.get<Failure>());
        break;
      default:
        from_peer(invent, world, neighbours, invent.get<Note>());
    }
    exchange.settle();
  }
}

}  // namespace monarch
