#include "monarch/base/error.h"
#include "monarch/quorum/coordinator.h"

namespace monarch::quorum {
namespace {

// The others wait for a joiner that has come no closer in so many commits.
constexpr std::uint32_t kCommitsWithoutGainMax = 4;

}  // namespace

void Coordinator::load() {
  const auto loaders = in_phase(Phase::loading);
  if (loaders.empty()) {
    // The first step waits for replica 0 anyway. With its weights and its seed, a script that seeds
    // each replica in another way gives the same run every time.
    const auto starting = in_phase(Phase::starting);
    if (awaits_all_replicas_ && slots_[0].failures == 0 && !starting.empty() &&
        starting[0]->index == 0)
      return;
    const auto ready = in_phase(Phase::ready);
    const auto able = std::ranges::find_if(ready, [](Replica* r) { return !r->any(&Rank::left); });
    if (able == ready.end() || attempt_) return;
    enter(**able, Phase::loading);
    return ask(**able, {.act = Act::load, .step = step_});
  }
  Replica& loader = *loaders[0];
  if (!loader.has_answered()) return;
  const Step found = loader.reports[0].step;
  if (found == 0 && step_ > 0)
    return end(text("every replica was lost at step ", step_, ", before the first checkpoint"));
  enter(loader, Phase::member);
  loader.order_id = 0;
  has_state_ = true;
  step_ = saved_ = saving_ = found;
  furthest_ = std::max(furthest_, found);
  save_due_ = now_ + policy_.checkpoint_interval;
  check_each_part_ = save_wanted_ = false;
  audited_ = kAllSteps;
  if (!policy_.on_demand) orders_.push_back({.act = Act::rewound, .step = found});
}

void Coordinator::heal(Replica& joiner) {
  if (joiner.has_answered()) {
    joiner.order_id = 0;
    const Report* failure = joiner.find(Result::failed);
    if (joiner.has_state) tell(joiner, {.act = failure != nullptr ? Act::retry : Act::commit});
    if (failure == nullptr) {
      if (std::exchange(joiner.has_state, true)) joiner.step = next(joiner.step);
    } else if (failure->lost_peer && joiner.source_scope != 0 &&
               std::exchange(joiner.unreachable_source, joiner.source) == joiner.source) {
      return leave_out(joiner, replicas_.at(joiner.source), failure->text);
    } else if (++joiner.failed_fetches > policy_.max_restarts) {
      return evict(joiner, Cause::link, "could not fetch its state: " + failure->text);
    } else {
      joiner.source_scope = 0;
    }
  }
  if (joiner.order_id != 0) return;
  if (joiner.source_scope == 0) {
    enter(joiner, Phase::ready);
  } else if (joiner.step < step_ && !joiner.any(&Rank::left)) {
    ask(joiner, {.act = Act::replay,
                 .scope = joiner.source_scope,
                 .step = joiner.step,
                 .until = next(joiner.step)});
  }
}

bool Coordinator::has_caught_up(const Replica& joiner) const {
  return joiner.source_scope != 0 && joiner.has_state && joiner.order_id == 0 &&
         joiner.step == step_;
}

void Coordinator::admit() {
  for (Replica* joiner : in_phase(Phase::healing)) {
    if (!has_caught_up(*joiner)) continue;
    enter(*joiner, Phase::member);
    joiner->source_scope = 0;
    audited_ = kAllSteps;
    abandon("");
  }
  release_sums();

  if (in_phase(Phase::ready).empty()) return;
  auto sources = in_phase(Phase::member);
  std::erase_if(sources, [](const Replica* source) { return source->served_scope != 0; });
  std::size_t turn = 0;
  for (Replica* joiner : in_phase(Phase::ready)) {
    if (sources.empty() || joiner->any(&Rank::left)) continue;
    // The last ones first, since the leader may have other duties.
    Replica& source = *sources[sources.size() - 1 - turn++ % sources.size()];
    if (source.served_scope == 0) {
      source.served_scope = ++last_number_;
      ++sources_;
      source.released = kAllSteps;
      tell(source, {.act = Act::serve, .scope = source.served_scope, .step = step_});
    }
    enter(*joiner, Phase::healing);
    joiner->source_scope = source.served_scope;
    joiner->source = source.id;
    joiner->step = step_;
    joiner->has_state = joiner->awaited = false;
    joiner->gap_least = kAllSteps;
    joiner->commits_without_gain = 0;
    ask(*joiner, {.act = Act::fetch, .scope = source.served_scope, .step = step_});
  }
}

void Coordinator::stop_serving(Replica& source) {
  const std::uint64_t scope = std::exchange(source.served_scope, 0);
  if (scope == 0) return;
  --sources_;
  orders_.push_back({.act = Act::close, .scope = scope});
  for (Replica* joiner : in_phase(Phase::healing)) {
    if (joiner->source_scope == scope) joiner->source_scope = 0;
  }
}

void Coordinator::release_sums() {
  if (sources_ == 0) return;
  std::multimap<std::uint64_t, const Replica*> joiners;  // by the scope that they fetch from
  for (const Replica* joiner : in_phase(Phase::healing))
    joiners.emplace(joiner->source_scope, joiner);
  for (auto& [id, source] : replicas_) {
    if (source.served_scope == 0) continue;
    Step needed = kAllSteps;
    bool needs_state = false;
    for (auto [each, last] = joiners.equal_range(source.served_scope); each != last; ++each) {
      needed = std::min(needed, each->second->step);
      needs_state = needs_state || !each->second->has_state;
    }
    if (needs_state || (needed == source.released && needed != kAllSteps)) continue;
    source.released = needed;
    tell(source, {.act = Act::release, .scope = source.served_scope, .step = needed});
    if (needed == kAllSteps) stop_serving(source);
  }
}

void Coordinator::review_gaps() {
  for (Replica* joiner : in_phase(Phase::healing)) {
    const Step gap = (step_ - joiner->step + parameters_->stride - 1) / parameters_->stride;
    if (joiner->has_state) {
      joiner->commits_without_gain = gap < joiner->gap_least ? 0 : joiner->commits_without_gain + 1;
      joiner->gap_least = std::min(joiner->gap_least, gap);
    }
    // With one sum to go, waiting for it here costs no more than waiting in the next commit would.
    joiner->awaited = gap >= parameters_->backlog_max || (joiner->has_state && gap <= 1) ||
                      joiner->commits_without_gain >= kCommitsWithoutGainMax;
  }
}

}  // namespace monarch::quorum
