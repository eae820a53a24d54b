#include "monarch/base/error.h"
#include "monarch/sim/training.h"

namespace monarch::sim {

using namespace quorum;
using namespace std::chrono_literals;

void Training::later(const Ref& rank, Duration delay, std::function<void()> action) {
  timeline.after(delay, [this, rank, action = std::move(action)] {
    if (!rank->alive) return;
    if (timeline.now() >= rank->frozen_until) return action();
    later(rank, rank->frozen_until - timeline.now(), action);
  });
}

void Training::work(const Ref& rank, Duration longest, std::function<void()> then) {
  rank->working = true;
  rank->obeying = true;
  later(rank, longest / 2 + timeline.jitter(longest / 2), [this, rank, then = std::move(then)] {
    rank->working = false;
    ++rank->progress;
    rank->obeying = false;
    then();
    obey_next(rank);
  });
}

void Training::wait(const Ref& rank, std::function<bool()> has_ended) {
  rank->obeying = false;
  if (has_ended()) return obey_next(rank);
  rank->obeying = true;
  later(rank, 4ms, [this, rank, has_ended = std::move(has_ended)] { wait(rank, has_ended); });
}

void Training::send(const Ref& rank, std::function<void()> delivery) {
  in_order(rank->last_sent, [this, delivery = std::move(delivery)] {
    delivery();
    advance();
  });
}

void Training::report(const Ref& rank, const Order& order, Report report) {
  report.order_id = order.order_id;
  if (order.digest) report.digest = text(rank->state.digest);
  report.digest_took = 1ms;
  report.rank = rank->rank;
  rank->last_report = {.reports = {{rank->replica, report}}};
  feed_back(rank, *rank->last_report);
}

void Training::heartbeat(const Ref& rank) {
  const Heartbeat sent{.progress = rank->progress,
                       .waiting = !rank->working,
                       .parcels = rank->parcels,
                       .written = saves_show_progress ? ++rank->written : 0};
  feed_back(rank, {.beats = {{rank->replica, rank->rank, sent}}});
  later(rank, coordinator.heartbeat_interval(), [this, rank] { heartbeat(rank); });
}

void Training::obey_next(const Ref& rank) {
  while (!rank->obeying && !rank->inbox.empty()) {
    const Order order = rank->inbox.front();
    rank->inbox.pop_front();
    obey(rank, order);
  }
}

void Training::obey(const Ref& rank, const Order& order) {
  const bool has_state = order.act == Act::serve || order.act == Act::save ||
                         order.act == Act::audit || order.act == Act::finish;
  if (rank->left && !has_state && order.act != Act::release) return;
  if ((has_state || order.act == Act::train || order.act == Act::replay) &&
      order.step != rank->state.step) {
    violations.push_back(text("an order for step ", order.step, " came at ", rank->state.step));
  }
  switch (order.act) {
    case Act::load:
      return work(rank, 20ms, [this, rank, order] {
        if (checkpointed_ > 0) rank->state = checkpoint_.at(rank->rank);
        report(rank, order, {.step = checkpointed_});
      });
    case Act::serve:
      rank->source_scope = order.scope;
      sources_[order.scope] = rank->index;
      return void(snapshots_[{order.scope, rank->rank, 0}] = rank->state);
    case Act::release:
      snapshots_.erase({order.scope, rank->rank, 0});
      sums_.erase(sums_.lower_bound({order.scope, rank->rank, 0}),
                  sums_.lower_bound({order.scope, rank->rank, order.step}));
      return void(rank->source_scope = order.step == kAllSteps ? 0 : rank->source_scope);
    case Act::fetch:
    case Act::replay:
      return fetch(rank, order);
    case Act::train:
      return train(rank, order);
    case Act::audit:
      return report(rank, order, {});
    case Act::save:
      return save(rank);
    case Act::finish:
      return leave_loop(rank, {}, [this, rank] {
        send(rank, [this, rank] { coordinator.returned(rank->replica, rank->rank); });
      });
    default:
      return apply(rank, order.act);
  }
}

void Training::save(const Ref& rank) {
  const Duration takes = save_times[rank->index] + timeline.jitter(80ms);
  later(rank, takes, [this, rank, state = rank->state, loads = rank->loads_seen] {
    auto& shards = partial_[{rank->replica, state.step}];
    shards[rank->rank] = state;
    // A replica that loads first clears away what others have left half done.
    if (shards.size() < policy_.ranks || loads != orders_given[Act::load]) return;
    if (failing_savers.contains(rank->index))
      return send(rank, [this, rank] { coordinator.saved(rank->replica, "its group was lost"); });
    // One that was removed may finish late, and the folder keeps the newest.
    if (state.step >= checkpointed_) checkpoint_ = shards;
    checkpointed_ = std::max(checkpointed_, state.step);
    send(rank, [this, rank] { coordinator.saved(rank->replica, ""); });
  });
}

void Training::leave_loop(const Ref& rank, Duration longest, std::function<void()> then) {
  rank->working = rank->obeying = true;
  later(rank, times_after_loop[rank->index],
        [this, rank, longest, then = std::move(then)] { work(rank, longest, then); });
}

void Training::fetch(const Ref& rank, const Order& order) {
  const bool is_replay = order.act == Act::replay;
  if (is_replay) rank->open = order;
  const Key key{order.scope, rank->rank, is_replay ? order.step : 0};
  const auto is_there = [=, this] {
    return is_replay ? sums_.contains(key) : snapshots_.contains(key);
  };
  wait(rank, [=, this] {
    if (!is_there() && !closed_.contains(order.scope)) return false;
    work(rank, fetch_time, [=, this] {
      // If its source has died, it may have got all the same.
      if (!is_there() || (closed_.contains(order.scope) && timeline.random(2) == 0)) {
        if (!closed_.contains(order.scope)) violations.emplace_back("it was released too early");
        return report(rank, order, {.result = Result::failed, .text = "gone"});
      }
      if (bad_links_.contains({rank->index, sources_.at(order.scope)}))
        return report(rank, order, {.result = Result::failed, .text = "cut", .lost_peer = 0});
      is_replay ? void(rank->sum = sums_.at(key)) : void(rank->state = snapshots_.at(key));
      report(rank, order, {});
    });
    return true;
  });
}

// Returns the report of a rank that has noticed a bad link, and an empty one if it has yet to.
std::optional<Report> Training::link_failure(const Ref& rank, const Collective& collective,
                                             Instant began) {
  for (const auto& [ends, notice_time] : bad_links_) {
    if (!collective.positions.contains(ends.first) || !collective.positions.contains(ends.second))
      continue;
    if (timeline.now() < began + notice_time) return Report{};
    Report failure{.result = Result::failed, .text = "a link is bad"};
    const bool is_an_end = rank->index == ends.first || rank->index == ends.second;
    // The others may take an end that gives up for one that they have lost.
    if (is_an_end || timeline.random(4) == 0) {
      const bool names_second = is_an_end ? rank->index == ends.first : timeline.random(2) == 0;
      failure.lost_peer = collective.positions.at(names_second ? ends.second : ends.first);
    }
    return failure;
  }
  return {};
}

void Training::train(const Ref& rank, const Order& order) {
  rank->open = order;
  rank->sum.reset();
  if (std::exchange(rank->scope, order.scope) != order.scope) rank->collectives = 0;
  const Key key{order.scope, rank->rank, rank->collectives++};
  work(rank, 20ms, [=, this] {
    Collective& collective = collectives_[key];
    ++collective.arrived;
    collective.positions[rank->index] = order.position;
    for (Step step = order.step; step < order.until; ++step) {
      const sampling::Span share = batching_.share(step, order.position, order.members);
      for (const sampling::Span part : batching_.parts(share, rank->rank)) {
        for (std::uint64_t n = 0; n < part.count; ++n) collective.samples.push_back(part.first + n);
      }
    }
    wait(rank, [=, this, &collective, began = timeline.now()] {
      if (const std::optional<Report> failure = link_failure(rank, collective, began)) {
        if (failure->result == Result::failed) report(rank, order, *failure);
        return failure->result == Result::failed;
      }
      const bool is_whole = collective.arrived == order.members;
      const bool is_troubled = collective.broken || closed_.contains(order.scope);
      // A failure may reach some of the ranks only after they have the sum.
      if (is_troubled && (!is_whole || timeline.random(2) == 0)) {
        report(rank, order, {.result = Result::failed, .text = "a link broke"});
      } else if (is_whole) {
        rank->sum = collective.samples;
        const bool is_finite = std::ranges::count(collective.samples, non_finite_sample) == 0;
        report(rank, order, {.result = is_finite ? Result::done : Result::non_finite});
      }
      return is_troubled || is_whole;
    });
  });
}

void Training::apply(const Ref& rank, Act decision) {
  if (!rank->open) return void(violations.emplace_back("a verdict came for nothing"));
  const Order order = *std::exchange(rank->open, {});
  if (decision == Act::retry) return;
  if (decision == Act::skip) rank->sum.reset();
  if (decision == Act::commit && order.act == Act::train && !rank->sum)
    return void(violations.emplace_back("a rank without the sum was told to commit"));
  // One that was removed may still act on a decision that a later history has undone.
  if (order.order_id > rewound_after_) {
    const auto entry = committed_.try_emplace({order.step, rank->rank}, rank->sum).first;
    if (entry->second != rank->sum) violations.push_back(text("two sums for step ", order.step));
  }
  for (const std::uint64_t sample : rank->sum.value_or(Samples{}))
    rank->state.digest = sampling::mix(rank->state.digest, sample);
  rank->state.step = order.until;
  if (rank->source_scope != 0) {
    sums_[{rank->source_scope, rank->rank, order.step}] = rank->sum;
    const auto kept = std::distance(sums_.lower_bound({rank->source_scope, rank->rank, 0}),
                                    sums_.upper_bound({rank->source_scope, rank->rank, kAllSteps}));
    backlog_most = std::max<std::uint64_t>(backlog_most, kept);
  }
  work(rank, 2ms, [this, rank] {
    if (rank->state.step < break_at) return;
    rank->left = true;
    send(rank, [this, rank] { coordinator.left(rank->replica, rank->rank, rank->state.step); });
    leave_loop(rank, 30ms, [this, rank] {
      send(rank, [this, rank] { coordinator.broke(rank->replica, rank->rank); });
    });
  });
}

}  // namespace monarch::sim
