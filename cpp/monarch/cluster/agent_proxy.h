#pragma once

#include <deque>
#include <functional>
#include <map>

#include "monarch/cluster/neighbours.h"

namespace monarch::cluster {

/// The proxy handles the messages that are addressed to a gateway itself. It passes requests to its
/// host's agent, and that agent's output to the controller's.
class AgentProxy {
 public:
  /// Output that the controller has not taken yet. Past it, procs that print wait.
  static constexpr std::size_t kOutputBytesMax = 1U << 20U;

  using Send = std::function<void(const ProcId& to, Message message)>;

  AgentProxy(GatewayEnvironment& environment, Neighbours& neighbours, HostId host, Send send)
      : environment_(environment), neighbours_(neighbours), host_(host), send_(std::move(send)) {}

  /// Throws `Error` if the message is malformed.
  void serve(const ProcId& from, const Message& message);
  void agent_done(CallId call, std::string_view body = {});
  bool wants_output() const { return output_bytes_ < kOutputBytesMax; }
  void take_output(control::Output output);

  /// Returns the owner of a mesh that was started through this gateway, while both last.
  std::optional<ProcId> owner_of(MeshId mesh) const;
  /// In the controller's gateway: the hosts of every `Keep`.
  const Ranges& kept() const { return kept_; }
  bool has_procs() const { return !meshes_.empty(); }
  void member_ended(const ProcId& member);
  void owners_ended(const std::function<bool(const ProcId&)>& has_ended);

 private:
  struct Asked {
    ProcId from;
    Header header;
  };
  struct Mesh {
    ProcId owner;
    Ranges remaining;  // ranks
  };
  struct Showing {
    std::size_t bytes = 0;
    CallId flush = kNoCall;  // to answer when all before it has been shown
  };

  void pass_to_agent(const Asked& asked, control::ToAgent request);
  void reply(const Asked& asked, std::string_view body = {});
  std::string list_workers() const;
  void answer_flushes();

  GatewayEnvironment& environment_;
  Neighbours& neighbours_;
  HostId host_;
  Send send_;
  std::uint64_t last_call_ = 0;
  std::map<CallId, Asked> asked_;
  std::map<MeshId, Mesh> meshes_;
  Ranges kept_;
  std::deque<Showing> showing_;
  std::size_t output_bytes_ = 0;
};

}  // namespace monarch::cluster
