#pragma once

#include "monarch/cluster/gateway_protocol.h"
#include "monarch/sim/process.h"

namespace monarch::sim {

/// This is the production `GatewayProtocol`, with a model of TCP in place of its TLS streams: a
/// connection keeps its order, stalls across a partition, and loses what is on its way when it is
/// reset.
class Gateway final : public Process, private cluster::GatewayEnvironment {
 public:
  Gateway(Host& host, std::size_t machine, const cluster::HostIncarnation& host_incarnation,
          Duration liveness_timeout);

  /// Resets each connection, with a chance of one in `odds`.
  void reset_connections(std::uint64_t odds);
  /// Sends again what a partition has held up.
  void retransmit();
  /// Crashes it, together with its worker.
  void crash();

  const std::size_t machine;
  cluster::GatewayProtocol protocol;
  std::optional<Failure> departure;
  std::uint64_t packets_sent = 0;

 private:
  /// One end of a connection, or a dial.
  struct Socket {
    Gateway* owner = nullptr;
    cluster::LinkId link;
    std::weak_ptr<Socket> peer;
    bool is_connected = false;
    bool is_reset = false;
    std::string unflushed;
    std::list<std::string> stalled;
    Instant last_arrival;
    bool is_full = false;
  };
  using Action = std::function<void(Gateway&, Socket&)>;

  Instant now() override { return time.now(); }
  void tick_by(Instant when) override { set_alarm(when, Noise::background); }
  Buffer allocate(std::size_t size) override { return Buffer::allocate(size); }
  void dial(const cluster::LinkId& link, const std::string& address,
            const cluster::Greeting& greeting, Duration timeout) override;
  void hang_up(const cluster::LinkId& link) override;
  bool has_room(const cluster::LinkId& link) override;
  void write(const cluster::LinkId& link, std::string_view bytes) override {
    sockets_.at(link)->unflushed += bytes;
  }
  void flush(const cluster::LinkId& link) override;
  void hand_over(const ProcId& to, Message message) override;
  void tell_agent(control::ToAgent request) override;
  void use_key(HostIndex, const Key&) override {}
  void leave(const Failure& why) override;
  void retire() override {}

  void receive(const ProcId& from, const Message& message) override {
    protocol.receive(from, message);
  }
  void peer_dying(const ProcId& proc) override { protocol.proc_dying(proc); }
  void peer_lost(const ProcId& proc, const Failure& why) override { protocol.proc_lost(proc, why); }
  void tick() override { protocol.tick(); }
  void run_pending() override;

  /// Runs `action` in the socket's owner, in order, unless the socket has been closed by then.
  static void on(const std::shared_ptr<Socket>& socket, Duration delay, Action action);
  static void disconnect(const std::shared_ptr<Socket>& socket, Duration delay);
  Duration latency();
  void take_call(const std::shared_ptr<Socket>& caller, const cluster::Greeting& greeting);
  void transmit(Socket& socket, std::string bytes);

  std::map<cluster::LinkId, std::shared_ptr<Socket>> sockets_;
};

}  // namespace monarch::sim
