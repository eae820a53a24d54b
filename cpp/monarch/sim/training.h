#pragma once

#include <deque>
#include <memory>
#include <set>

#include "monarch/quorum/dispatcher.h"
#include "monarch/quorum/relay.h"
#include "monarch/sampling/samples.h"
#include "monarch/sim/timeline.h"

namespace monarch::sim {

/// A `Training` runs the real coordinator, dispatcher and relays, with ranks that follow its orders
/// in simulated time. A "gradient" is the list of its samples, and a "state" is the list of the
/// sums that were applied.
class Training {
 public:
  static constexpr std::uint64_t kGlobalBatch = 23;

  Training(std::uint64_t seed, const quorum::Policy& policy, quorum::RunParameters parameters);

  /// Runs until the end, or for a simulated day. After each event, it calls `inject_faults` with
  /// the number of events so far.
  void run(const std::function<void(std::uint64_t)>& inject_faults = {});

  // Each does nothing if no replica has that index now.
  void kill(std::uint32_t index);
  void freeze(std::uint32_t index, Duration how_long);
  void corrupt(std::uint32_t index);
  /// The members' collectives fail, though none has died.
  void break_links();
  /// From now on, a collective of the replicas at these two indices fails after `notice_time`,
  /// and so does a transfer between them.
  void cut_link(std::uint32_t one, std::uint32_t other, Duration notice_time);
  void mend_links() { bad_links_.clear(); }
  /// Freezes the relay of the replica at that index.
  void freeze_relay(std::uint32_t index, Duration how_long);

  quorum::Coordinator coordinator;
  Timeline timeline;
  /// If 0, there are no relays.
  std::uint32_t replicas_per_relay = 0;
  Duration fetch_time = std::chrono::milliseconds(10);
  /// All replicas leave their loops by a `break` when they have got so far.
  quorum::Step break_at = quorum::kAllSteps;
  /// A sample that makes a gradient not finite.
  std::uint64_t non_finite_sample = quorum::kAllSteps;

  /// By index: how long a replica's checkpoints take, and whose fail.
  std::map<std::uint32_t, Duration> save_times;
  std::set<std::uint32_t> failing_savers;
  /// Whether heartbeats show progress throughout a checkpoint's write.
  bool saves_show_progress = false;
  /// By index: how long a replica's function goes on after its loop.
  std::map<std::uint32_t, Duration> times_after_loop;

  std::optional<quorum::Order> end;
  /// The evictions and the notes.
  std::vector<quorum::Order> failures;
  std::vector<std::string> violations;
  std::map<quorum::Act, std::uint64_t> orders_given;
  std::uint64_t events = 0;
  std::uint64_t total_losses = 0;
  std::uint64_t relays_lost = 0;
  std::uint64_t messages_received = 0;  // with reports or heartbeats, by the dispatcher
  std::uint64_t backlog_most = 0;

 private:
  using Samples = std::vector<std::uint64_t>;
  struct State {
    quorum::Step step = 0;
    std::uint64_t digest = 0;
  };
  struct RelayProc {
    quorum::RelayId id;
    quorum::Relay relay;
    std::set<quorum::ReplicaId> replicas;
    Instant frozen_until;
    Instant due;
    Instant last_sent;
    Instant last_received;
  };
  using RelayRef = std::shared_ptr<RelayProc>;
  struct Rank {
    quorum::ReplicaId replica = 0;
    std::uint32_t index = 0;
    std::uint32_t rank = 0;
    bool alive = true;
    bool working = true;  // or else it waits
    bool obeying = false;
    bool left = false;
    Instant frozen_until;
    Instant last_sent;
    std::map<quorum::RelayId, Instant> last_delivered;
    std::uint64_t parcels = 0;
    std::uint64_t written = 0;
    std::uint64_t route = 0;
    RelayRef relay;
    std::optional<quorum::Feedback> last_report;
    std::uint64_t progress = 0;
    std::deque<quorum::Order> inbox;
    State state;
    std::optional<quorum::Order> open;  // what awaits its decision
    std::optional<Samples> sum;
    std::uint64_t loads_seen = 0;  // when it was last given an order
    std::uint64_t source_scope = 0;
    std::uint64_t scope = 0;
    std::uint64_t collectives = 0;  // in that scope
  };
  using Ref = std::shared_ptr<Rank>;
  struct Collective {
    Samples samples;
    std::uint32_t arrived = 0;
    bool broken = false;
    std::map<std::uint32_t, std::uint32_t> positions;  // by index
  };

  void advance();
  void carry_out(const quorum::Order& order);
  void start(const quorum::Order& order);
  void kill_ranks(quorum::ReplicaId replica, Duration within);
  std::vector<Ref> ranks_at(std::uint32_t index);
  void check_the_end();

  void in_order(Instant& last, std::function<void()> arrival);
  void at_relay(const RelayRef& relay, const std::function<void()>& action);
  void receive(const std::string& feedback);
  void feed_back(const Ref& rank, const quorum::Feedback& feedback);
  void send_parcels(quorum::RelayId route, const std::vector<quorum::Parcel>& parcels);
  void deliver(const quorum::Parcel& parcel, quorum::RelayId route);
  void announce_route(quorum::ReplicaId replica, std::uint64_t number, const RelayRef& relay);
  void attach(quorum::ReplicaId replica, std::uint32_t index);
  void forget(quorum::ReplicaId replica);
  void replace_relay(quorum::RelayId id);

  void later(const Ref& rank, Duration delay, std::function<void()> action);
  void work(const Ref& rank, Duration longest, std::function<void()> then);
  void wait(const Ref& rank, std::function<bool()> has_ended);
  void send(const Ref& rank, std::function<void()> delivery);
  void report(const Ref& rank, const quorum::Order& order, quorum::Report report);
  void heartbeat(const Ref& rank);
  void obey_next(const Ref& rank);
  void obey(const Ref& rank, const quorum::Order& order);
  void fetch(const Ref& rank, const quorum::Order& order);
  void save(const Ref& rank);
  void leave_loop(const Ref& rank, Duration longest, std::function<void()> then);
  std::optional<quorum::Report> link_failure(const Ref& rank, const Collective& collective,
                                             Instant began);
  void train(const Ref& rank, const quorum::Order& order);
  void apply(const Ref& rank, quorum::Act decision);

  quorum::Policy policy_;
  quorum::Dispatcher dispatcher_{coordinator};
  std::map<quorum::RelayId, RelayRef> relays_;
  std::map<std::uint32_t, RelayRef> sections_;
  std::uint64_t last_route_ = 0;
  std::map<quorum::ReplicaId, std::uint32_t> ranks_ready_;
  quorum::RunParameters parameters_;
  sampling::Batching batching_;
  std::map<quorum::ReplicaId, std::vector<Ref>> replicas_;
  std::set<std::uint64_t> closed_;
  std::map<std::uint64_t, std::uint32_t> sources_;  // the index that serves each scope
  std::map<std::pair<std::uint32_t, std::uint32_t>, Duration> bad_links_;
  std::map<std::uint32_t, Instant> held_out_until_;  // by index, each of which has its own host
  using Key = std::tuple<std::uint64_t, std::uint32_t, std::uint64_t>;  // scope, rank, and a number
  std::map<Key, Collective> collectives_;
  std::map<Key, State> snapshots_;
  std::map<Key, std::optional<Samples>> sums_;
  using Shards = std::map<std::uint32_t, State>;
  std::map<std::pair<quorum::ReplicaId, quorum::Step>, Shards> partial_;
  Shards checkpoint_;
  quorum::Step checkpointed_ = 0;
  std::uint64_t last_order_id_ = 0;
  std::uint64_t rewound_after_ = 0;  // an order id
  /// What was committed, by first step and rank. A skipped step has no value.
  std::map<std::pair<quorum::Step, std::uint32_t>, std::optional<Samples>> committed_;
};

}  // namespace monarch::sim
