#pragma once

#include <deque>
#include <map>
#include <memory>

#include "monarch/cluster/gateway_protocol.h"
#include "monarch/mesh/agents.h"
#include "monarch/tls/dial.h"
#include "monarch/transport/local_network.h"

namespace monarch::gateway {

/// A gateway is one host's way to the rest of one job: a `GatewayProtocol`, joined to TLS links on
/// one side, and to the host's agent and procs on the other. To those it is a proc like any other.
///
/// It runs in a process that has no Python and does nothing that blocks, which is why a busy host
/// is never silent. Use it on its loop's thread.
class Gateway final : private cluster::GatewayEnvironment,
                      private transport::LocalNetwork::Listener {
 public:
  struct Place {
    HostId job{};
    cluster::HostIncarnation incarnation;
    Duration liveness_timeout{};
  };

  Gateway(io::EventLoop& loop, const Place& place, const control::GatewaySetup& setup,
          io::Fd agent);

  /// Answers a greeting that is meant for this gateway.
  void admit(const cluster::Greeting& greeting, std::unique_ptr<tls::TlsStream> stream);
  /// Takes in what its procs have sent, and sends what is due. Call after each event.
  void run_pending();
  /// While it is awake, procs do not wake it: `run_pending` must be called again and again.
  void set_awake(bool awake);
  std::uint64_t activity() const { return protocol_.activity(); }

  /// Why it has left the job, if it has.
  const std::optional<Failure>& departure() const { return departure_; }
  bool finished() { return protocol_.neighbours().finished(); }
  bool retires() const { return retires_; }
  /// The worker is about to exit. `expected` says that this job has asked for that.
  void report_own_exit(const std::string& what, bool expected);
  /// Reports the worker's exit too, but only when the procs have had their grace, or say that they
  /// need none.
  void preempt(int signal);

 private:
  struct Wire {
    std::unique_ptr<tls::Dial> dial;
    std::unique_ptr<tls::TlsStream> stream;
  };

  Instant now() override { return Clock::now(); }
  void tick_by(Instant when) override { ticker_.fire_by(when); }
  Buffer allocate(std::size_t size) override;
  void dial(const cluster::LinkId& link, const std::string& address,
            const cluster::Greeting& greeting, Duration timeout) override;
  void hang_up(const cluster::LinkId& link) override { wires_.erase(link); }
  bool has_room(const cluster::LinkId& link) override { return stream(link).has_room(); }
  void write(const cluster::LinkId& link, std::string_view bytes) override {
    stream(link).write(bytes);
  }
  void flush(const cluster::LinkId& link) override { stream(link).flush(); }
  void hand_over(const ProcId& to, Message message) override;
  void tell_agent(control::ToAgent request) override;
  void use_key(HostIndex first, const Key& key) override { keys_[first] = key; }
  void leave(const Failure& why) override;
  void retire() override { retires_ = index_of(self_.host) != 0; }

  void deliver(const ProcId& from, Message message) override;
  void dial(const ProcId& to, std::vector<io::Fd> link) override;
  void hung_up(const ProcId& peer) override { protocol_.proc_dying(peer); }
  void broken(const ProcId& peer, const std::string& reason) override;

  tls::TlsStream& stream(const cluster::LinkId& link) { return *wires_.at(link).stream; }
  void dialled(const cluster::LinkId& link, tls::Dial::Result result);
  void start(const cluster::LinkId& link, std::unique_ptr<tls::TlsStream> opened);
  void on_agent_message(control::FromAgent news, std::vector<io::Fd> fds);
  void lose_agent(HostId host);
  void read_output();
  void trim_pool();

  io::EventLoop& loop_;
  const ProcId self_;
  const control::GatewaySetup& setup_;
  io::Timer ticker_;
  io::Timer trimmer_;
  Agents agents_;
  transport::LocalNetwork network_;
  std::optional<io::Connection> output_;  // on a worker
  std::string address_;                   // at which the job first reached this worker
  bool output_paused_ = false;
  std::map<HostIndex, Key> keys_;  // by the first host that each is for
  std::map<cluster::LinkId, Wire> wires_;
  std::deque<control::ProcLoss> losses_;
  std::optional<Failure> departure_;
  std::optional<io::Timer> exit_timer_;
  Duration grace_{};        // the longest of any procs here
  bool may_leave_ = false;  // its procs have had their notice
  bool retires_ = false;
  cluster::GatewayProtocol protocol_;
};

}  // namespace monarch::gateway
