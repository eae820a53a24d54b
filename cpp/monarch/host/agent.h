#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "monarch/base/recent.h"
#include "monarch/host/launcher.h"

namespace monarch {

/// The host agent: starts procs, introduces them to each other and reports their ends. It is the
/// one authority on whether a proc is alive. It runs on one thread, until its controller has ended
/// and no proc is left.
class Agent final : private Launcher::Listener {
 public:
  /// Procs whose owner has ended get this long to clean up before they are killed.
  static constexpr Duration kOrphanGrace = std::chrono::seconds(2);
  /// A dial can outrun the request for its mesh. After this long, the mesh is taken to be gone.
  static constexpr Duration kUnknownMeshTimeout = std::chrono::seconds(30);

  Agent(HostId host, Fd controller, pid_t controller_pid);
  void run() { loop_.run(); }

 private:
  using PeerId = std::uint64_t;
  /// Whoever is connected: the controller, a proc, or a process of another controller.
  struct Peer {
    std::unique_ptr<Connection> connection;
    std::optional<ProcId> proc;
    std::set<ProcId> dialled;
    bool greeted = false;
  };
  struct Proc {
    PeerId peer = 0;
    std::string name;
    pid_t pid = 0;
    bool reported_in = false;
    std::optional<Failure> verdict;  // known before it has ended
  };
  struct Mesh {
    ProcId owner;
    std::size_t procs = 0;
    Duration next_proc_timeout{};
    Instant start_deadline = kNever;
    Instant kill_deadline = kNever;
  };
  struct EarlyDial {
    PeerId peer = 0;
    control::Dial dial;
    std::vector<Fd> link;
    Instant deadline;
  };

  PeerId add_peer(Fd socket, std::optional<ProcId> proc);
  void accept_guests();
  void read_peer(PeerId id);
  void handle(PeerId from, control::ToAgent request, std::vector<Fd> fds);
  void greet(Peer& peer, std::uint32_t version);
  void spawn(const control::SpawnProcs& request);
  void dial(PeerId from, const control::Dial& dial, std::vector<Fd> link);
  void kill_mesh(MeshId mesh, const Failure& verdict, bool only_silent);
  void send(PeerId to, const control::FromAgent& news, std::vector<Fd> fds = {});
  void end(const ProcId& id, const Failure& why);
  void controller_ended();
  void tick();

  void started(const ProcId& proc, pid_t pid) override;
  void not_started(const ProcId& proc, const std::string& reason) override;
  void exited(const ProcId& proc, int status) override;

  HostId host_;
  ProcId controller_;
  EventLoop loop_;
  Timer ticker_;
  Watch guests_;
  std::optional<Watch> controller_watch_;
  Launcher launcher_;
  PeerId last_peer_ = 0;
  std::map<PeerId, Peer> peers_;
  std::map<ProcId, Proc> procs_;
  std::map<MeshId, Mesh> meshes_;
  std::list<EarlyDial> early_dials_;
  Recent<ProcId, Failure, 65536> ended_;
};

}  // namespace monarch
