#include "monarch/sim/gateway.h"

#include "monarch/sim/cluster.h"

namespace monarch::sim {
namespace {

using namespace std::chrono_literals;
using cluster::DialError;
using cluster::LinkId;

constexpr Duration kJitterMax = 30ms;
constexpr std::size_t kSocketBytes = 100'000;

}  // namespace

Gateway::Gateway(Host& host, std::size_t machine, const cluster::HostIncarnation& host_incarnation,
                 Duration liveness_timeout)
    : Process(host, gateway_of(host.id)),
      machine(machine),
      protocol(*this, host.id, host_incarnation, liveness_timeout) {}

Duration Gateway::latency() { return time.latencies.between_hosts + time.jitter(kJitterMax); }

void Gateway::on(const std::shared_ptr<Socket>& socket, Duration delay, Action action) {
  if (!socket) return;
  Gateway& owner = *socket->owner;
  socket->last_arrival = std::max(socket->last_arrival, owner.now() + delay);
  owner.later(
      socket->last_arrival - owner.now(),
      [&owner, weak = std::weak_ptr(socket), action = std::move(action)] {
        const auto open = weak.lock();
        const auto* current = open ? find(owner.sockets_, open->link) : nullptr;
        if (current != nullptr && *current == open) action(owner, *open);
      },
      Noise::background);
}

void Gateway::disconnect(const std::shared_ptr<Socket>& socket, Duration delay) {
  on(socket, delay, [](Gateway& owner, Socket& closed) {
    owner.sockets_.erase(closed.link);
    owner.protocol.neighbours().disconnected(closed.link, "reset");
  });
}

void Gateway::dial(const LinkId& link, const std::string& address,
                   const cluster::Greeting& greeting, Duration timeout) {
  const auto socket = sockets_[link] = std::make_shared<Socket>(Socket{this, link});
  const auto fail = [this, weak = std::weak_ptr(socket)](DialError dial_error) {
    const auto dialling = weak.lock();
    if (!dialling || dialling->is_connected) return;
    sockets_.erase(dialling->link);
    protocol.neighbours().dial_failed(dialling->link, dial_error, "");
  };
  later(timeout, [fail] { fail(DialError::unreachable); }, Noise::background);
  Cluster& cluster = host.cluster;
  const std::size_t target = address.empty() ? link.peer.host : std::stoul(address);
  if (!cluster.can_reach(machine, target)) return;
  if (cluster.has_crashed(target)) {
    return later(latency(), [fail] { fail(DialError::unreachable); }, Noise::background);
  }
  Gateway* worker = cluster.gateway_for(target, greeting);
  if (worker == nullptr) {
    return on(socket, latency(), [](Gateway& dialler, Socket& refused) {
      dialler.protocol.neighbours().answered(refused.link, {});
    });
  }
  worker->later(
      latency(),
      [worker, weak = std::weak_ptr(socket), greeting] {
        worker->take_call(weak.lock(), greeting);
      },
      Noise::background);
}

// The caller may have given up.
void Gateway::take_call(const std::shared_ptr<Socket>& caller, const cluster::Greeting& greeting) {
  const cluster::Answer answer = protocol.neighbours().admit(greeting);
  std::weak_ptr<Socket> accepted;
  if (answer.admission == cluster::Admission::admitted) {
    const LinkId link{greeting.from, false};
    hang_up(link);
    accepted = sockets_[link] = std::make_shared<Socket>(Socket{this, link, caller, true});
    if (!caller) disconnect(accepted.lock(), latency());
  }
  on(caller, latency(), [answer, accepted](Gateway& dialler, Socket& socket) {
    socket.peer = accepted;
    socket.is_connected = true;
    dialler.protocol.neighbours().answered(socket.link, answer);
  });
}

void Gateway::hang_up(const LinkId& link) {
  const auto entry = sockets_.extract(link);
  const auto peer = entry ? entry.mapped()->peer.lock() : nullptr;
  if (peer && host.cluster.can_reach(machine, peer->owner->machine)) disconnect(peer, latency());
}

bool Gateway::has_room(const LinkId& link) {
  const Socket& socket = *sockets_.at(link);
  return !socket.is_full && socket.unflushed.size() < kSocketBytes;
}

void Gateway::flush(const LinkId& link) {
  const auto& socket = sockets_.at(link);
  if (socket->unflushed.empty()) return;
  socket->is_full = socket->unflushed.size() >= kSocketBytes;
  ++packets_sent;
  transmit(*socket, std::exchange(socket->unflushed, {}));
  if (!socket->is_full) return;
  on(socket, latency(), [](Gateway& owner, Socket& drained) {
    drained.is_full = false;
    owner.protocol.neighbours().has_room(drained.link);
  });
}

void Gateway::transmit(Socket& socket, std::string bytes) {
  const auto peer = socket.peer.lock();
  if (!peer) return;
  if (!socket.stalled.empty() || !host.cluster.can_reach(machine, peer->owner->machine)) {
    return socket.stalled.push_back(std::move(bytes));
  }
  const Duration departs = work();
  // In two pieces, so that a reset can fall inside a frame.
  const std::size_t cut =
      time.latencies.jitter && time.random(4) == 0 ? time.random(bytes.size()) : 0;
  for (std::string piece : {bytes.substr(0, cut), bytes.substr(cut)}) {
    if (piece.empty()) continue;
    on(peer, departs + latency(), [piece = std::move(piece)](Gateway& owner, Socket& open) {
      if (open.is_reset) return;
      owner.host.cluster.note_arrival(owner.incarnation);
      owner.work();
      owner.protocol.neighbours().receive(open.link, piece);
    });
  }
}

void Gateway::retransmit() {
  for (const auto& [link, socket] : sockets_) {
    for (std::string& bytes : std::exchange(socket->stalled, {}))
      transmit(*socket, std::move(bytes));
  }
}

void Gateway::reset_connections(std::uint64_t odds) {
  for (const auto& [link, socket] : sockets_) {
    const auto peer = socket->peer.lock();
    if (!peer || time.random(odds) != 0) continue;
    for (const auto& end : {socket, peer}) {
      end->is_reset = true;
      disconnect(end, latency());
    }
  }
}

void Gateway::crash() {
  while (!sockets_.empty()) hang_up(LinkId(sockets_.begin()->first));
  die(true);
  host.abandon(Cause::died);
}

void Gateway::hand_over(const ProcId& to, Message message) {
  if (!departure) send(to, message);
}

void Gateway::tell_agent(control::ToAgent request) {
  if (!departure) host.request(id, request);
}

void Gateway::leave(const Failure& why) {
  departure = why;
  time.after({}, [this] { host.abandon(departure->cause); });
}

void Gateway::run_pending() {
  protocol.run_pending();
  if (protocol.neighbours().finished()) die(false);
}

}  // namespace monarch::sim
