#include "monarch/quorum/coordinator.h"

#include <cmath>

#include "monarch/base/check.h"
#include "monarch/base/error.h"

namespace monarch::quorum {
namespace {

constexpr Duration kHeartbeatIntervalMax = std::chrono::milliseconds(500);
// The clocks run this often in each `progress_timeout`, but at least once for each heartbeat.
constexpr int kTicksPerTimeout = 32;
constexpr Duration kBackoffLeast = std::chrono::milliseconds(100);
constexpr Duration kBackoffMax = std::chrono::minutes(1);
// A replacement may take this many times as long to start as any replica before it.
constexpr int kStartupMargin = 3;

Duration backoff(std::uint32_t failures) {
  if (failures < 2) return {};
  return std::min(kBackoffLeast * (1 << std::min(failures - 2, 16U)), kBackoffMax);
}

}  // namespace

Duration Policy::heartbeat_interval() const {
  return std::min(progress_timeout / 8, kHeartbeatIntervalMax);
}

bool Coordinator::Replica::any(bool Rank::* flag) const { return std::ranges::any_of(ranks, flag); }
bool Coordinator::Replica::all(bool Rank::* flag) const { return std::ranges::all_of(ranks, flag); }

bool Coordinator::Replica::has_answered() const {
  return order_id != 0 && ranks_reported == ranks.size();
}

const Report* Coordinator::Replica::find(Result result) const {
  const auto found = std::ranges::find(reports, result, &Report::result);
  return found == reports.end() ? nullptr : &*found;
}

bool Coordinator::Replica::is_unwinding() const {
  return has_left &&
         std::ranges::any_of(ranks, [](const Rank& rank) { return rank.left && !rank.broke; });
}

Coordinator::Coordinator(const Policy& policy) : policy_(policy) {
  MONARCH_CHECK(policy.ranks > 0);
  resize(policy.replicas);
}

std::vector<Order> Coordinator::advance(Instant now) {
  now_ = now;
  if (!std::exchange(has_news_, false) && orders_.empty() && now < due_) return {};
  due_ = now + std::min(policy_.progress_timeout / kTicksPerTimeout, heartbeat_interval());
  // Cap the elapsed time, so that our own pause is not counted as the replicas' silence.
  const Duration elapsed =
      std::min(now - std::exchange(clocks_ran_, now), 2 * heartbeat_interval());
  if (!ended_) run_clocks(elapsed);
  for (std::size_t given = ~std::size_t{}; !ended_ && given != orders_.size();) {
    given = orders_.size();
    if (attempt_) conclude_attempt();
    if (!ended_ && !has_state_) load();
    for (Replica* joiner : in_phase(Phase::healing)) heal(*joiner);
    release_sums();
    if (!ended_) start_and_dismiss();
    if (!ended_ && has_state_ && !attempt_) continue_training();
  }
  // Nothing follows the end.
  const auto last = std::ranges::find(orders_, Act::end, &Order::act);
  if (last != orders_.end()) {
    orders_.erase(last + 1, orders_.end());
  } else if (ended_) {
    orders_.clear();
  }
  return std::exchange(orders_, {});
}

void Coordinator::resize(std::uint32_t replicas) {
  MONARCH_CHECK(replicas > 0);
  has_news_ = true;
  policy_.replicas = replicas;
  slots_.resize(std::max<std::size_t>(slots_.size(), replicas));
  for (Slot& slot : slots_) slot.vacant = false;
}

void Coordinator::fail(const std::string& reason) { end(reason); }

void Coordinator::submit(const Task& task) {
  MONARCH_CHECK(policy_.on_demand && task.number > task_.number);
  task_ = task;
  is_task_open_ = has_news_ = true;
}

void Coordinator::died(ReplicaId id) {
  Replica* replica = find(id);
  if (replica != nullptr && !replica->all(&Rank::returned)) remove(*replica, true);
}

void Coordinator::cannot_start(ReplicaId id) {
  if (Replica* replica = find(id)) {
    slots_[replica->index].vacant = true;
    remove(*replica, false);
  }
}

void Coordinator::ready(ReplicaId id, std::uint32_t rank, const RunParameters& parameters) {
  Replica* replica = find(id);
  if (replica == nullptr || replica->phase != Phase::starting) return;
  MONARCH_CHECK(parameters.stride > 0);
  if (!parameters_) parameters_ = parameters;
  if (parameters.description != parameters_->description) {
    return end(text("the replicas train differently: replica ", replica->index, " has ",
                    parameters.description, ", but another has ", parameters_->description));
  }
  replica->ranks.at(rank).ready = true;
  if (!replica->all(&Rank::ready)) return;
  has_news_ = true;
  enter(*replica, Phase::ready);
  replica->clock.reset();
  longest_start_ = std::max(longest_start_, now_ - replica->started);
}

void Coordinator::report(ReplicaId id, std::uint32_t rank, Report report) {
  MONARCH_CHECK(rank < policy_.ranks || rank == kAllRanks);
  Replica* replica = find(id);
  if (replica == nullptr || replica->order_id == 0 || report.order_id != replica->order_id) return;
  if (replica->phase == Phase::member && report.result == Result::failed) abandon(report.text);
  if (replica->has_answered()) return;
  report.rank = rank;
  std::vector<Report>& reports = replica->reports;
  if (rank == kAllRanks) reports.clear();
  const auto place = std::ranges::lower_bound(reports, rank, {}, &Report::rank);
  if (place != reports.end() && place->rank == rank) return;
  reports.insert(place, std::move(report));
  replica->ranks_reported = rank == kAllRanks ? policy_.ranks : replica->ranks_reported + 1;
  replica->clock.reset();
  if (!replica->has_answered()) return;
  if (replica->phase != Phase::member || !attempt_ ||
      ++attempt_->answers >= by_phase_[std::size_t(Phase::member)].size()) {
    has_news_ = true;
  }
}

std::uint64_t Coordinator::heartbeat(ReplicaId id, std::uint32_t rank, const Heartbeat& heartbeat,
                                     Instant now) {
  Replica* replica = find(id);
  if (replica == nullptr) return 0;
  HeartbeatMerger::Merged all{heartbeat, believed_until(now, policy_.relay_interval())};
  if (rank != kAllRanks) {
    replica->heartbeats.hear(rank, heartbeat, believed_until(now, heartbeat_interval()));
    all = replica->heartbeats.merged();
  }
  replica->clock.hear(all.heartbeat, all.valid_until);
  if (std::optional<Save>& save = replica->save; save && all.heartbeat.written > save->written)
    save = {save->step, all.heartbeat.written};
  return all.heartbeat.parcels;
}

void Coordinator::left(ReplicaId id, std::uint32_t rank, Step step) {
  Replica* replica = find(id);
  if (replica == nullptr || replica->phase == Phase::finishing) return;
  replica->ranks.at(rank).left = replica->has_left = has_news_ = true;
  replica->step = step;
  if (replica->phase != Phase::member) {
    replica->order_id = 0;
  } else if (step != step_) {  // it was admitted, but left before it had applied the last sum
    tell(*replica, {.act = Act::dismiss});
    remove(*replica, false);
  } else if (attempt_ && attempt_->until > step_) {
    report(id, rank, {.order_id = replica->order_id, .result = Result::failed});
  }
}

void Coordinator::broke(ReplicaId id, std::uint32_t rank) {
  if (Replica* replica = find(id)) replica->ranks.at(rank).broke = loop_ended_ = has_news_ = true;
}

void Coordinator::returned(ReplicaId id, std::uint32_t rank) {
  if (Replica* replica = find(id)) {
    replica->ranks.at(rank).returned = true;
    has_news_ = has_news_ || replica->all(&Rank::returned);
  }
}

std::vector<ReplicaId> Coordinator::finished() const {
  std::vector<ReplicaId> ids;
  for (const auto& [id, replica] : replicas_) {
    if (replica.phase == Phase::finishing && replica.all(&Rank::returned)) ids.push_back(id);
  }
  return ids;
}

Coordinator::Replica* Coordinator::find(ReplicaId id) {
  const auto found = replicas_.find(id);
  return found == replicas_.end() ? nullptr : &found->second;
}

std::vector<Coordinator::Replica*> Coordinator::everyone() const {
  std::vector<Replica*> all;
  for (const auto& replicas : by_phase_) all.insert(all.end(), replicas.begin(), replicas.end());
  return all;
}

void Coordinator::enter(Replica& replica, Phase phase) {
  std::erase(by_phase_[std::size_t(replica.phase)], &replica);
  replica.phase = phase;
  std::vector<Replica*>& others = by_phase_[std::size_t(phase)];
  others.insert(std::ranges::upper_bound(others, replica.index, {}, &Replica::index), &replica);
}

void Coordinator::tell(const Replica& replica, Order order) {
  order.replica = replica.id;
  order.index = replica.index;
  orders_.push_back(std::move(order));
}

void Coordinator::ask(Replica& replica, Order order) {
  order.order_id = replica.order_id = ++last_number_;
  replica.reports.clear();
  replica.ranks_reported = 0;
  tell(replica, std::move(order));
}

void Coordinator::note(Cause cause, const std::string& text) {
  orders_.push_back({.act = Act::note, .step = trained_steps(), .cause = cause, .text = text});
}

void Coordinator::remove(Replica& replica, bool failed) {
  const bool held_state = replica.phase >= Phase::member;
  const bool was_finishing = replica.phase == Phase::finishing;
  const bool first_loss = held_state && attempt_ && !std::exchange(attempt_->lost_a_member, true);
  Slot& slot = slots_[replica.index];
  if (failed) slot.not_before = now_ + backoff(++slot.failures);
  if (saver_ == replica.id) save_again();
  stop_serving(replica);
  has_news_ = true;
  std::erase(by_phase_[std::size_t(replica.phase)], &replica);
  replicas_.erase(ReplicaId{replica.id});
  if (!held_state) return;

  abandon("");
  const bool total_loss = in_phase(was_finishing ? Phase::finishing : Phase::member).empty();
  if (total_loss) {
    has_state_ = finishing_ = false;
    const bool can_restore = policy_.checkpoints || policy_.tasks_restore;
    if (step_ > 0 && (!can_restore || stop_requested_)) {
      return end(text("every replica was lost at step ", trained_steps(),
                      can_restore ? "" : ", and there is no checkpoint_dir"));
    }
    is_task_open_ = task_.number > 0;  // its result may have been lost too
  }
  if (failed && (first_loss || (total_loss && !attempt_))) count_setback();
}

void Coordinator::evict(Replica& replica, Cause cause, const std::string& text) {
  tell(replica, {.act = Act::evict, .step = trained_steps(), .cause = cause, .text = text});
  remove(replica, true);
}

void Coordinator::count_setback() {
  if (++setbacks_ <= policy_.max_restarts) return;
  const Step reached = policy_.on_demand ? trained_steps() : furthest_;
  end(text("the run failed ", setbacks_, " times without getting past step ", reached));
}

void Coordinator::run_clocks(Duration elapsed) {
  const bool has_members = !in_phase(Phase::member).empty();
  const bool any_waits = std::ranges::any_of(
      in_phase(has_members ? Phase::member : Phase::ready),
      [&](Replica* each) { return !each->has_left && each->clock.is_waiting(now_); });
  // One that is through with its function waits only for those that have left their loops too.
  const bool any_is_through =
      (finishing_ || loop_ended_) && std::ranges::any_of(replicas_, [&](const auto& entry) {
        const Replica& replica = entry.second;
        return replica.all(&Rank::returned) ||
               (replica.all(&Rank::broke) && replica.clock.is_waiting(now_));
      });
  std::vector<Replica*> stalled;
  for (Replica* each : everyone()) {
    Replica& replica = *each;
    if (replica.save) time_save(replica, *replica.save, elapsed);
    const bool has_left = replica.has_left || replica.phase == Phase::finishing;
    const bool is_missed = has_left ? any_is_through : has_members && replica.phase < Phase::member;
    Duration allowance = policy_.progress_timeout;
    if (!replica.has_trained || has_left) allowance = std::max(allowance, policy_.startup_timeout);
    if (replica.phase == Phase::starting)
      allowance = std::max(allowance, kStartupMargin * longest_start_);
    // Healing may take long, but a member that has lent its memory must not wait for a frozen
    // reader.
    const bool is_frozen = replica.clock.count_silence(now_, elapsed) > policy_.progress_timeout;
    if (is_frozen && replica.phase == Phase::healing) allowance = policy_.progress_timeout;
    // Ranks that have left wait for the rest, who may be stuck in a collective with them.
    const bool has_partly_left = has_left && replica.any(&Rank::broke) && !replica.all(&Rank::left);
    if (has_partly_left && replica.phase == Phase::member && !replica.has_answered() && attempt_) {
      if (!replica.clock.run(elapsed, policy_.progress_timeout)) continue;
      return end(text("only some ranks of replica ", replica.index, " left the loop at step ",
                      step_, ": a break must happen on all of them"));
    }
    if (replica.clock.is_waiting(now_) || (has_left && replica.all(&Rank::returned))) {
      replica.clock.reset();
    } else if ((any_waits || is_missed) && replica.clock.run(elapsed, allowance)) {
      stalled.push_back(&replica);
    }
  }
  for (Replica* replica : stalled) {
    const double seconds = std::floor(10 * in_seconds(replica->clock.stalled())) / 10;
    const bool has_left = replica->has_left || replica->phase == Phase::finishing;
    evict(
        *replica, Cause::stalled,
        text("made no progress for ", seconds, " s",
             has_left ? " after its loop. Long work there belongs in `with replica.busy():`" : ""));
  }
}

void Coordinator::start_and_dismiss() {
  const auto members = in_phase(Phase::member);
  const bool is_whole = replicas_.size() == policy_.replicas && members.size() == replicas_.size();
  if (is_whole && members.back()->index < policy_.replicas) return;
  const bool can_shrink = !attempt_ && !members.empty() && members[0]->index < policy_.replicas;
  std::vector<bool> taken(slots_.size());
  for (auto entry = replicas_.begin(); entry != replicas_.end();) {
    Replica& replica = (entry++)->second;
    const bool is_extra = replica.index >= policy_.replicas;
    const bool is_stranded =
        replica.has_left && replica.any(&Rank::broke) && !has_caught_up(replica);
    const bool is_needless = replica.phase < Phase::member
                                 ? is_extra || is_stranded || stop_requested_ || finishing_
                                 : is_extra && can_shrink;
    if (is_needless) {
      tell(replica, {.act = Act::dismiss});
      remove(replica, false);
    } else {
      taken[replica.index] = true;
    }
  }
  if (stop_requested_ && !has_state_)
    return end(step_ > 0 ? text("every replica was lost at step ", trained_steps()) : "");
  if (stop_requested_ || finishing_) return;

  for (std::uint32_t index = 0; index < policy_.replicas; ++index) {
    const Slot& slot = slots_[index];
    if (awaits_all_replicas_ && slot.failures > policy_.max_restarts)
      return end(
          text("replica ", index, " failed ", slot.failures, " times before the first step"));
    if (taken[index] || slot.vacant) continue;
    if (now_ < slot.not_before) {
      due_ = std::min(due_, slot.not_before);
      continue;
    }
    const ReplicaId id = ++last_number_;
    Replica made{id, index, now_, std::vector<Rank>(policy_.ranks), HeartbeatMerger(policy_.ranks)};
    Replica& replica = replicas_.emplace(id, std::move(made)).first->second;
    enter(replica, Phase::starting);
    tell(replica, {.act = Act::start});
  }
  if (!has_state_ && !expects_more()) end("no replica can be started");
}

bool Coordinator::expects_more() const {
  std::vector<bool> settled(slots_.size());
  for (const auto& [id, replica] : replicas_) {
    if (replica.phase >= Phase::member) settled[replica.index] = true;
  }
  for (std::uint32_t index = 0; index < policy_.replicas && !stop_requested_; ++index) {
    const Slot& slot = slots_[index];
    if (!settled[index] && !slot.vacant && slot.failures <= policy_.max_restarts) return true;
  }
  return false;
}

void Coordinator::end(const std::string& error) {
  if (!std::exchange(ended_, true))
    orders_.push_back({.act = Act::end, .step = trained_steps(), .text = error});
}

}  // namespace monarch::quorum
