#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>

#include "monarch/host/inspector.h"
#include "monarch/host/launcher.h"
#include "monarch/host/link_broker.h"
#include "monarch/host/output.h"
#include "monarch/io/black_box.h"
#include "monarch/supervision/restarts.h"

namespace monarch::host {

/// The host agent is the one authority on whether a proc is alive, why it ended and whether it gets
/// a replacement. It runs on one thread, until its controller has ended and no proc is left. On a
/// worker, the job's gateway stands for the controller.
class Agent final : private Launcher::Listener, private LinkBroker::Listener {
 public:
  /// Procs whose owner has ended get this long to clean up before they are killed.
  static constexpr Duration kOrphanGrace = std::chrono::seconds(2);

  Agent(HostId host, io::Fd controller, pid_t controller_pid, std::string scratch);
  void run() { loop_.run(); }

 private:
  /// This says where a proc stands in a pre-emption.
  enum class PreemptionState : std::uint8_t { unconcerned, told, cleaning_up };
  /// A proc is one incarnation of a rank.
  struct Proc {
    io::Fd control;  // its end, until it is launched
    Instant launch_at = kNever;
    Instant report_by = kNever;
    std::unique_ptr<io::BlackBox> black_box;
    pid_t pid = 0;
    std::uint64_t oom_kills_before = 0;
    bool reported_in = false;
    PreemptionState preemption_state = PreemptionState::unconcerned;
    std::optional<Failure> cause_of_death;  // known before it has ended

    bool is_backing_off(Instant now) const { return launch_at != kNever && launch_at > now; }
  };
  struct Mesh {
    control::SpawnProcs spec;
    ProcId requester;  // its owner, or a gateway
    supervision::Restarts restarts;
    std::map<std::uint32_t, Proc> procs;
    Instant kill_at = kNever;
    Instant grace_ends = kNever;
    int preempted_by = 0;  // a signal
    /// In a restart of all ranks together: those that have ended so far, and the back-off.
    std::optional<std::vector<control::ProcLoss>> regrouping;
    Duration regroup_delay{};
  };

  void request(const ProcId& from, control::ToAgent request, std::vector<io::Fd> fds) override;
  void hung_up(const ProcId& proc) override;
  void inspect(control::Inspect request, Inspector::Answer answer) override {
    inspector_.inspect(std::move(request), std::move(answer));
  }
  void started(const ProcId& id, pid_t pid) override;
  void not_started(const ProcId& id, const std::string& reason) override;
  void exited(const ProcId& id, int status) override;

  void greet(const ProcId& from, std::vector<io::Fd>& fds);
  void spawn(const ProcId& from, control::SpawnProcs& spec);
  void signal(const ProcId& from, const control::SignalProcs& request);
  void preempt(const ProcId& from, const control::Preempt& request);
  void answer_preemptions();
  void end_grace(Mesh& mesh);
  void prepare(Mesh& mesh, std::uint32_t rank, Duration delay);
  void launch(Mesh& mesh, std::uint32_t rank);
  void end_procs(Mesh& mesh, bool by_force, const std::string& reason);
  void kill(const ProcId& id, const Failure& cause_of_death);
  void ended(const ProcId& id, Failure why);
  void regroup(Mesh& mesh, Duration delay, const std::string& cause);
  void announce(Mesh& mesh, std::vector<control::ProcLoss> losses, Duration delay);
  void stop_orphan(Mesh& mesh);
  void stop_orphans(const std::optional<ProcId>& owner);
  void tick();
  void keep_lease();
  std::vector<std::string> peek(const ProcId& id) const;
  void exit_if_done();

  static std::string name_of(const Mesh& mesh, std::uint32_t rank, pid_t pid);
  Proc& proc(const ProcId& id) { return meshes_.at(id.mesh).procs.at(id.rank); }

  HostId host_;
  std::string scratch_;
  std::optional<ProcId> controller_;  // until it ends
  io::EventLoop loop_;
  io::Timer ticker_;
  control::Lease lease_;
  io::Timer lease_timer_;
  std::optional<io::Watch> controller_watch_;
  LinkBroker link_broker_;
  Inspector inspector_;
  Output output_;
  Launcher launcher_;
  std::map<MeshId, Mesh> meshes_;
  std::deque<control::ProcLoss>
      unlaunched_;  // ended by the next tick, away from any loop over procs
  std::vector<std::pair<ProcId, CallId>> preemptions_;  // unanswered
  std::uint64_t oom_kills_explained_ = 0;
};

}  // namespace monarch::host
