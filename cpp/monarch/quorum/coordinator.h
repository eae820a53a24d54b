#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "monarch/quorum/messages.h"
#include "monarch/quorum/progress_clock.h"

namespace monarch::quorum {

/// A `Policy` has the user's settings for a run.
struct Policy {
  std::uint32_t replicas = 1;
  std::uint32_t ranks = 1;  // of each replica
  Duration progress_timeout = std::chrono::seconds(60);
  Duration startup_timeout = std::chrono::minutes(10);  // also for healing and the first step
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
};

/// The `Coordinator` decides who trains, who heals from whom, and whether a step counts. It has no
/// clock and does no I/O: tell it what has happened, and then carry out what `advance` returns.
/// One thread.
///
/// The *members* are the replicas that hold the current state. They make one *attempt* at a time,
/// which commits only if every rank of every one of them reports success while all are still
/// members. Whatever a replica says after it has been removed is ignored.
class Coordinator {
 public:
  explicit Coordinator(const Policy& policy);

  /// Call it after any of the others, and at least once in each `heartbeat_interval`.
  std::vector<Order> advance(Instant now);
  Duration heartbeat_interval() const;

  // From the user.
  void resize(std::uint32_t replicas);
  void stop() { stop_requested_ = true; }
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
  void report(ReplicaId id, std::uint32_t rank, const Report& report);
  void heartbeat(ReplicaId id, std::uint32_t rank, const Heartbeat& heartbeat, Instant now);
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
    std::optional<Report> report;
  };

  struct Replica {
    ReplicaId id;
    std::uint32_t index;
    Instant started;
    std::vector<Rank> ranks;
    ProgressClock clock;
    Phase phase = Phase::starting;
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
  };

  struct Attempt {
    Step until = 0;  // `step_`, if it is only an audit
    bool audits = false;
    std::uint64_t task = 0;
    bool abandoned = false;
    bool lost_a_member = false;
    std::string failure;
  };

  // coordinator.cc: the replicas' lives.
  Replica* find(ReplicaId id);
  std::vector<Replica*> in_phase(Phase phase);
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
  bool is_save_due(Step step) const;
  void save();
  void finish();
  Step next(Step step) const { return std::min(step + parameters_->stride, parameters_->total); }

  Policy policy_;
  std::optional<RunParameters> parameters_;
  std::map<ReplicaId, Replica> replicas_;
  std::vector<Slot> slots_;
  std::vector<Order> orders_;
  std::uint64_t last_number_ = 0;  // of replicas, orders and scopes alike
  Instant now_;
  Duration longest_start_{};

  Step step_ = 0;
  Step furthest_ = 0;
  std::uint32_t setbacks_ = 0;
  std::uint32_t divergences_ = 0;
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

  ReplicaId saver_ = 0;
  Step saving_ = 0;  // the last step that was tried
  Step saved_ = 0;
  Step save_by_ = 0;
  Instant save_due_;
  bool save_wanted_ = false;
};

}  // namespace monarch::quorum
