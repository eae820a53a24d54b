#include "monarch/base/error.h"
#include "monarch/quorum/coordinator.h"

namespace monarch::quorum {
namespace {

// Digests take at most about 1 part in so many of the time.
constexpr int kAuditRatio = 200;

}  // namespace

void Coordinator::continue_training() {
  if (finishing_) return finish();
  admit();
  if (save_wanted_) save();
  if (std::ranges::any_of(in_phase(Phase::member), &Replica::is_unwinding)) return;
  if (stop_requested_ || loop_ended_ || step_ >= parameters_->total) return finish();
  if (awaits_all_replicas_ && expects_more()) return;
  for (const Replica* joiner : in_phase(Phase::healing)) {
    if (joiner->awaited && joiner->source_scope != 0) return;
  }
  awaits_all_replicas_ = false;
  if (now_ < retry_at_) {
    due_ = std::min(due_, retry_at_);
    return;
  }
  if (policy_.on_demand) return continue_task();
  begin(next(step_));
}

void Coordinator::continue_task() {
  // A replica that joins while there is no task is checked, and announced, by an audit alone.
  const bool must_audit =
      is_task_open_ ? task_.needs_audit && audited_ != step_ : audited_ == kAllSteps;
  if (must_audit) return begin(step_);
  if (is_task_open_) begin(next(step_));
}

void Coordinator::begin(Step until) {
  const auto members = in_phase(Phase::member);
  const bool only_audit = until == step_;
  const bool is_due = only_audit || audited_ == kAllSteps || now_ >= audit_due_;
  attempt_ = {.until = until, .audits = is_due || is_save_due(until), .task = task_.number};
  if (member_scope_ == 0) member_scope_ = ++last_number_;
  std::uint32_t position = 0;
  for (Replica* member : members) {
    ask(*member, {.act = only_audit ? Act::audit : Act::train,
                  .scope = member_scope_,
                  .step = step_,
                  .until = until,
                  .position = position++,
                  .members = static_cast<std::uint32_t>(members.size()),
                  .digest = attempt_->audits && members.size() > 1,
                  .check_each_part = check_each_part_,
                  .task = task_.number});
  }
}

void Coordinator::abandon(const std::string& failure) {
  if (attempt_ && !std::exchange(attempt_->abandoned, true)) attempt_->failure = failure;
  if (member_scope_ == 0) return;
  orders_.push_back({.act = Act::close, .scope = member_scope_});
  for (const Replica* member : in_phase(Phase::member))
    tell(*member, {.act = Act::abandon, .scope = member_scope_});
  member_scope_ = 0;
}

void Coordinator::conclude_attempt() {
  for (const Replica* member : in_phase(Phase::member)) {
    if (!member->has_answered()) return;
  }
  if (!attempt_->abandoned && attempt_->audits && passes_audit()) audited_ = step_;
  const Attempt attempt = *std::exchange(attempt_, {});
  const bool trained = attempt.until > step_;
  const Act decision = decide(attempt);
  const auto members = in_phase(Phase::member);
  orders_.reserve(orders_.size() + 3 * members.size());  // the decision, the commit, the next step
  double count = 0;
  bool is_last = decision == Act::skip;
  for (const Replica* member : members) {
    double own = 0;  // as a relay sums it, so that the total does not depend on the route
    for (const Report& report : member->reports) {
      own += report.count;
      is_last = is_last || report.is_last;
    }
    count += own;
  }
  for (Replica* member : members) {
    member->order_id = 0;
    member->has_trained = member->has_trained || !attempt.abandoned;
    if (trained && !ended_) tell(*member, {.act = decision, .count = count, .is_last = is_last});
  }
  if (decision == Act::retry || ended_) return;
  if (!trained) {
    if (policy_.on_demand) commit(step_);
    return;
  }
  if (policy_.on_demand && attempt.task == task_.number) {
    is_task_open_ = !is_last;
    if (decision == Act::commit) task_.trained_steps = members[0]->reports[0].step;
  }
  save_wanted_ = attempt.audits && is_save_due(attempt.until);
  if (decision == Act::commit) commit(attempt.until);
  step_ = attempt.until;
  check_each_part_ = false;
  review_gaps();
}

bool Coordinator::passes_audit() {
  const auto members = in_phase(Phase::member);
  std::map<std::string, std::vector<Replica*>> members_by_digest;
  Duration longest{};
  for (Replica* member : members) {
    std::string digests;
    for (const Report& report : member->reports) {
      digests += (digests.empty() ? "" : " | ") + report.digest;
      longest = std::max(longest, report.digest_took);
    }
    members_by_digest[digests].push_back(member);
  }
  audit_due_ = now_ + kAuditRatio * longest;
  if (members_by_digest.size() == 1) return true;

  std::string listing;
  const std::vector<Replica*>* majority = nullptr;
  for (const auto& [digests, holders] : members_by_digest) {
    listing += holders.size() == 1 ? "\n  replica" : "\n  replicas";
    for (const Replica* member : holders) listing += text(" ", member->index);
    listing += ": " + digests;
    if (2 * holders.size() > members.size()) majority = &holders;
  }
  if (majority == nullptr || ++divergences_ > policy_.max_restarts) {
    end(text("the replicas' states differ at step ", trained_steps(),
             loop_ended_ ? ", where one left its loop" : "",
             ". All must do the same to them, outside of the parts. Their digests:", listing));
    return false;
  }
  for (const auto& [digests, holders] : members_by_digest) {
    if (&holders == majority) continue;
    for (Replica* member : holders)
      evict(*member, Cause::diverged, "had another state than most. The digests:" + listing);
  }
  return false;
}

Act Coordinator::decide(const Attempt& attempt) {
  if (attempt.abandoned) {
    if (!attempt.lost_a_member && !attempt.failure.empty()) link_failed(attempt.failure);
    return Act::retry;
  }
  if (attempt.until > step_) outage_.reset();
  bool is_finite = true;
  std::string non_finite_samples;
  for (const Replica* member : in_phase(Phase::member)) {
    is_finite = is_finite && member->find(Result::non_finite) == nullptr;
    for (const Report& report : member->reports) {
      if (!report.text.empty())
        non_finite_samples += text("\n  replica ", member->index, ": ", report.text);
    }
  }
  if (is_finite) return Act::commit;
  std::string finding = text("the gradients of step ", trained_steps(), " were not finite");
  if (!std::exchange(check_each_part_, true)) {
    note(Cause::non_finite, finding + ", so it is tried again");
    return Act::retry;
  }
  finding += " twice:" + (non_finite_samples.empty() ? " each replica's were, but not their sum"
                                                     : non_finite_samples);
  if (!policy_.skip_non_finite) {
    end(finding);
    return Act::retry;
  }
  note(Cause::non_finite, finding + "\nIt is skipped");
  if (!policy_.on_demand) count_setback();  // there the task fails, so the user hears of it
  return Act::skip;
}

void Coordinator::commit(Step until) {
  const Step shown = policy_.on_demand ? trained_steps() : until;
  for (Replica* member : in_phase(Phase::member)) {
    std::string records = std::move(member->reports[0].records);
    for (std::size_t n = 1; n < member->reports.size(); ++n) records += member->reports[n].records;
    tell(*member,
         {.act = Act::committed, .step = step_, .until = shown, .text = std::move(records)});
    slots_[member->index].failures = 0;
  }
  if (until <= furthest_) return;
  furthest_ = until;
  setbacks_ = 0;
}

void Coordinator::finish() {
  if (finishing_) {
    if (finished().size() < in_phase(Phase::finishing).size()) return;
    const bool is_kept = !policy_.checkpoints || saved_ == step_;
    return end(is_kept ? "" : text("the last step, ", step_, ", could not be saved"));
  }
  // The last step is saved before any wait for replacements, which may take long.
  if (audited_ != step_) return begin(step_);
  if (!settle_last_save() || expects_more()) return;
  finishing_ = true;
  for (Replica* member : in_phase(Phase::member)) {
    enter(*member, Phase::finishing);
    member->clock.reset();
    tell(*member, {.act = Act::finish, .step = step_});
  }
}

}  // namespace monarch::quorum
