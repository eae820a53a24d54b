#pragma once

#include <array>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "monarch/quorum/heartbeat_merger.h"
#include "monarch/quorum/messages.h"
#include "monarch/quorum/progress_clock.h"

namespace monarch::quorum {

/// A `Policy` has the user's settings for a run.
struct Policy {
  std::uint32_t replicas = 1;
  std::uint32_t ranks = 1;  // of each replica
  Duration progress_timeout = std::chrono::seconds(60);
  Duration startup_timeout = std::chrono::minutes(10);  // also for healing and for a save
  std::uint32_t max_restarts = 5;                       // setbacks with no new step between them
  bool skip_non_finite = false;
  bool checkpoints = false;
  Step checkpoint_every = 0;  // if 0, by `checkpoint_interval`
  Duration checkpoint_interval = std::chrono::minutes(5);
  /// The members work only on tasks that are given to `submit`. A task takes one attempt or more,
  /// so `step` counts commits of any kind, and the ranks report how many were optimizer steps.
  bool on_demand = false;
  /// A run on demand outlives the loss of every replica, since a task can bring its state back.
  bool tasks_restore = false;

  /// Returns how often a rank sends a heartbeat.
  Duration heartbeat_interval() const;
  /// Returns how often, at the least, a relay passes heartbeats on.
  Duration relay_interval() const { return std::max(heartbeat_interval(), progress_timeout / 16); }
};

/// The `Coordinator` decides who trains, who heals from whom, and whether a step counts. It has no
/// clock and does no I/O: tell it what has happened, and then carry out what `advance` returns.
/// One thread.
///
/// The *members* are the replicas that hold the current state. They make one *attempt* at a time,
/// which commits only if every rank of every one of them reports success while all are still
/// members. Whatever a replica says after it has been removed is ignored.
///
/// A step costs time in proportion to the reports. Only news that can change a decision, such as
/// an attempt's last report, makes `advance` look at every replica.
class Coordinator {
 public:
  explicit Coordinator(const Policy& policy);

  /// Call it after any of the others, and when it is `due`.
  std::vector<Order> advance(Instant now);
  const Policy& policy() const { return policy_; }
  Instant due() const { return due_; }
  Duration heartbeat_interval() const { return policy_.heartbeat_interval(); }

  // From the user.
  void resize(std::uint32_t replicas);
  void stop() { stop_requested_ = has_news_ = true; }
  /// Wants a checkpoint of the present step or a later one, as soon as the members can make it.
  void save_soon() { save_by_ = policy_.checkpoints ? step_ : 0; }
  /// Is true until that checkpoint is whole, or has failed.
  bool is_saving_soon() const {
    return saved_ < save_by_ && (saver_ != 0 || saving_ < save_by_) && !ended_;
  }
  void fail(const std::string& reason);
  /// Has the members work on this task, until a report on a committed attempt says `is_last`. The
  /// task before it must have given its result. After the loss of every replica it is given again.
  void submit(const Task& task);

  // From the program that runs the replicas.
  void died(ReplicaId id);
  /// There is no host to start it on. Its index stays empty until the next `resize`.
  void cannot_start(ReplicaId id);

  // From ranks.
  void ready(ReplicaId id, std::uint32_t rank, const RunParameters& parameters);
  /// A report that comes twice counts once.
  void report(ReplicaId id, std::uint32_t rank, Report report);
  /// `rank` may be `kAllRanks`, as that of a report may. Returns how many parcels all of the
  /// replica's ranks are known to have taken.
  std::uint64_t heartbeat(ReplicaId id, std::uint32_t rank, const Heartbeat& heartbeat,
                          Instant now);
  /// `error` is empty if the checkpoint is whole.
  void saved(ReplicaId id, const std::string& error);
  /// The rank has left its loop early, with the state at `step`. It did so by a `break` if `broke`
  /// follows, and else by an exception. Until that is known, the others wait.
  void left(ReplicaId id, std::uint32_t rank, Step step);
  void broke(ReplicaId id, std::uint32_t rank);
  /// The rank's function has returned, after the order to `finish`.
  void returned(ReplicaId id, std::uint32_t rank);

  Step step() const { return step_; }
  /// Returns the step that messages name.
  Step trained_steps() const { return policy_.on_demand ? task_.trained_steps : step_; }
  /// Returns the replicas that have left the loop with the final state, and returned.
  std::vector<ReplicaId> finished() const;

 private:
  enum class Phase : std::uint8_t { starting, ready, loading, healing, member, finishing };

  struct Rank {
    bool ready = false;
    bool left = false;
    bool broke = false;
    bool returned = false;
  };

  /// A `Save` is a checkpoint that a replica is writing.
  struct Save {
    Step step = 0;
    std::uint64_t written = 0;  // the most that a heartbeat has shown
    Duration idle{};            // since then
  };

  struct Replica {
    ReplicaId id;
    std::uint32_t index;
    Instant started;
    std::vector<Rank> ranks;
    HeartbeatMerger heartbeats;
    ProgressClock clock;
    Phase phase = Phase::starting;  // only `enter` changes it
    std::vector<Report> reports;    // on its last order, by rank
    std::uint32_t ranks_reported = 0;
    bool has_left = false;  // any of its ranks has
    std::optional<Save> save;
    std::uint32_t failed_saves = 0;  // in a row
    Step step = 0;                   // of its state, until it is a member
    std::uint64_t order_id = 0;      // of the one that awaits its answer, or a decision
    bool has_trained = false;        // it has been through an attempt
    std::uint64_t served_scope = 0;  // the scope in which it publishes
    Step released = kAllSteps;
    // While it heals:
    std::uint64_t source_scope = 0;  // the scope that it fetches from
    bool has_state = false;
    bool awaited = false;  // the members make no new attempt until it has caught up
    Step gap_least = kAllSteps;
    std::uint32_t commits_without_gain = 0;
    std::uint32_t failed_fetches = 0;
    ReplicaId source = 0;
    ReplicaId unreachable_source = 0;  // the last from which a transfer has failed

    bool any(bool Rank::* flag) const;
    bool all(bool Rank::* flag) const;
    bool has_answered() const;
    /// Returns the first report with that result.
    const Report* find(Result result) const;
    /// Whether a rank has left its loop, and it is not yet known whether by an exception.
    bool is_unwinding() const;
  };

  /// A `Slot` is the history of one index, over all replicas that have had it.
  struct Slot {
    std::uint32_t failures = 0;  // since it last took part in a commit
    Instant not_before;
    bool vacant = false;
    std::uint32_t left_out = 0;  // how often, for a bad link
  };

  struct Attempt {
    Step until = 0;  // `step_`, if it is only an audit
    bool audits = false;
    std::uint64_t task = 0;
    bool abandoned = false;
    bool lost_a_member = false;
    std::string failure;
    std::size_t answers = 0;
  };

  /// An `Outage` is a row of attempts that have failed though every member lived.
  struct Outage {
    Instant since;
    std::uint32_t failures = 0;
    /// How often a rank of one of two replicas has said that it lost the other.
    std::map<std::pair<ReplicaId, ReplicaId>, std::uint64_t> complaints;
  };

  // coordinator.cc: the replicas' lives.
  Replica* find(ReplicaId id);
  /// Returns them in the order of their indices.
  std::vector<Replica*> in_phase(Phase phase) const { return by_phase_[std::size_t(phase)]; }
  std::vector<Replica*> everyone() const;
  void enter(Replica& replica, Phase phase);
  void tell(const Replica& replica, Order order);
  void ask(Replica& replica, Order order);
  void note(Cause cause, const std::string& text);
  void remove(Replica& replica, bool failed);
  void evict(Replica& replica, Cause cause, const std::string& text);
  void count_setback();
  void run_clocks(Duration elapsed);
  void start_and_dismiss();
  bool expects_more() const;
  void end(const std::string& error);

  // healing.cc: how a replica becomes a member.
  void load();
  void heal(Replica& joiner);
  bool has_caught_up(const Replica& joiner) const;
  void admit();
  void stop_serving(Replica& source);
  void release_sums();
  void review_gaps();

  // attempts.cc: what the members do.
  void continue_training();
  void continue_task();
  void begin(Step until);
  void abandon(const std::string& failure);
  void conclude_attempt();
  bool passes_audit();
  Act decide(const Attempt& attempt);
  void commit(Step until);
  void finish();
  Step next(Step step) const { return std::min(step + parameters_->stride, parameters_->total); }

  // saving.cc: who writes checkpoints.
  bool is_save_due(Step step) const;
  Replica* next_saver() const;
  void save();
  Duration save_allowance() const;
  void time_save(Replica& writer, Save& save, Duration elapsed);
  void give_up_save(Replica& writer, const std::string& why);
  void save_again();
  /// Has the last step saved. Returns whether that is done, or cannot be.
  bool settle_last_save();

  // links.cc: what follows when members cannot reach each other.
  void link_failed(const std::string& failure);
  bool leave_one_end_out(Outage& outage, const std::string& failure);
  void leave_out(Replica& replica, const Replica& other_end, const std::string& failure);

  Policy policy_;
  std::optional<RunParameters> parameters_;
  std::map<ReplicaId, Replica> replicas_;
  std::array<std::vector<Replica*>, std::size_t(Phase::finishing) + 1> by_phase_;
  std::vector<Slot> slots_;
  std::vector<Order> orders_;
  std::uint64_t last_number_ = 0;  // of replicas, orders and scopes alike
  Instant now_;
  Instant clocks_ran_;
  Instant due_;
  bool has_news_ = true;  // something has happened that can change a decision
  Duration longest_start_{};

  Step step_ = 0;
  Step furthest_ = 0;
  std::uint32_t setbacks_ = 0;
  std::uint32_t divergences_ = 0;
  std::uint32_t sources_ = 0;        // the replicas that have a `served_scope`
  bool has_state_ = false;           // some replica holds the state at `step_`
  bool awaits_all_replicas_ = true;  // as only the first attempt does
  bool stop_requested_ = false;
  bool loop_ended_ = false;  // early, by a `break`
  bool finishing_ = false;
  bool ended_ = false;

  Task task_;  // the latest
  bool is_task_open_ = false;

  std::optional<Attempt> attempt_;
  std::uint64_t member_scope_ = 0;  // the scope in which the members meet; 0 if they must meet anew
  bool check_each_part_ = false;
  Step audited_ = kAllSteps;  // the step at which the present members last agreed
  Instant audit_due_;
  std::optional<Outage> outage_;
  Instant retry_at_;

  ReplicaId saver_ = 0;  // the writer that is not overdue
  Step saving_ = 0;      // the last step that was tried
  Step saved_ = 0;
  Step save_by_ = 0;
  Instant save_due_;
  bool save_wanted_ = false;
  std::uint32_t save_retries_ = 0;
  std::uint32_t save_timeouts_ = 0;  // since the last success
  Duration longest_save_idle_{};     // at the end of a write that has succeeded
};

}  // namespace monarch::quorum
