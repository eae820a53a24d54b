#include "monarch/sim/training.h"

#include <numeric>

#include "monarch/base/error.h"

namespace monarch::sim {

using namespace quorum;
using namespace std::chrono_literals;

Training::Training(std::uint64_t seed, const Policy& policy, RunParameters parameters)
    : coordinator(policy),
      timeline(seed, {}),
      policy_(policy),
      parameters_(std::move(parameters)),
      batching_(kGlobalBatch, 3, policy.ranks) {}

void Training::run(const std::function<void(std::uint64_t)>& inject_faults) {
  std::function<void()> tick = [&] {
    advance();
    timeline.after(coordinator.heartbeat_interval(), tick);
  };
  tick();
  timeline.run_until(24h, [&] {
    if (inject_faults) inject_faults(events);
    ++events;
    return end || !violations.empty();
  });
  if (violations.empty()) check_the_end();
}

void Training::advance() {
  std::vector<Order> orders = coordinator.advance(timeline.now());
  for (const Order& order : orders) {
    ++orders_given[order.act];
    last_order_id_ = std::max(last_order_id_, order.order_id);
    carry_out(order);
  }
  const Dispatcher::Output output = dispatcher_.dispatch(std::move(orders), timeline.now());
  for (const auto& [route, parcels] : output.parcels) send_parcels(route, parcels);
  for (const Order& order : output.orders) {
    if (order.act == Act::evict || order.act == Act::dismiss) forget(order.replica);
  }
  for (const RelayId relay : output.silent_relays) replace_relay(relay);
}

void Training::carry_out(const Order& order) {
  switch (order.act) {
    case Act::start:
      return start(order);
    case Act::evict:
      failures.push_back(order);
      held_out_until_[order.index] = timeline.now() + order.hold_out;
      [[fallthrough]];
    case Act::dismiss:
      return kill_ranks(order.replica, 200ms);  // until then it goes on, with stale work
    case Act::close:
      return void(closed_.insert(order.scope));
    case Act::rewound:
      rewound_after_ = last_order_id_;
      total_losses += orders_given[Act::rewound] > 1 ? 1 : 0;
      if (order.step < checkpointed_) violations.emplace_back("it went back past a checkpoint");
      return void(committed_.erase(committed_.lower_bound({order.step, 0}), committed_.end()));
    case Act::end:
      return void(end = order);
    case Act::note:
      return failures.push_back(order);
    case Act::committed:
    case Act::abandon:  // ranks look at `closed_`
      return;
    default:
      for (const Ref& rank : replicas_.at(order.replica))
        rank->loads_seen = orders_given[Act::load];
  }
}

void Training::start(const Order& order) {
  if (const Instant until = held_out_until_[order.index]; timeline.now() < until) {
    coordinator.cannot_start(order.replica);
    return timeline.at(until, [this] { coordinator.resize(policy_.replicas); });
  }
  for (std::uint32_t number = 0; number < policy_.ranks; ++number) {
    const auto rank = std::make_shared<Rank>(Rank{order.replica, order.index, number});
    replicas_[order.replica].push_back(rank);
    heartbeat(rank);
    work(rank, 100ms, [this, rank] {
      send(rank, [this, rank] {
        coordinator.ready(rank->replica, rank->rank, parameters_);
        if (++ranks_ready_[rank->replica] == policy_.ranks) attach(rank->replica, rank->index);
      });
    });
  }
}

void Training::kill_ranks(ReplicaId replica, Duration within) {
  for (const Ref& rank : replicas_.at(replica))
    timeline.after(timeline.jitter(within), [rank] { rank->alive = false; });
}

std::vector<Training::Ref> Training::ranks_at(std::uint32_t index) {
  std::vector<Ref> newest;
  for (const auto& [id, ranks] : replicas_) {
    if (ranks[0]->index == index) newest = ranks;
  }
  return newest;
}

void Training::kill(std::uint32_t index) {
  const std::vector<Ref> ranks = ranks_at(index);
  if (ranks.empty()) return;
  const Ref& victim = ranks[timeline.random(ranks.size())];
  if (!std::exchange(victim->alive, false)) return;
  timeline.after(timeline.jitter(50ms), [this, replica = victim->replica] {
    coordinator.died(replica);
    forget(replica);
    kill_ranks(replica, 50ms);
    advance();
  });
}

void Training::freeze(std::uint32_t index, Duration how_long) {
  const std::vector<Ref> ranks = ranks_at(index);
  if (!ranks.empty())
    ranks[timeline.random(ranks.size())]->frozen_until = timeline.now() + how_long;
}

void Training::corrupt(std::uint32_t index) {
  for (const Ref& rank : ranks_at(index)) rank->state.digest += index + 1;
}

void Training::break_links() {
  if (!collectives_.empty()) collectives_.rbegin()->second.broken = true;
}

void Training::cut_link(std::uint32_t one, std::uint32_t other, Duration notice_time) {
  bad_links_[{one, other}] = bad_links_[{other, one}] = notice_time;
}

void Training::check_the_end() {
  if (!end) return void(violations.push_back(text("it hangs at step ", coordinator.step())));
  if (!end->text.empty()) return;
  const std::vector<ReplicaId> finished = coordinator.finished();
  if (finished.empty() && end->step > 0) violations.emplace_back("none has finished");
  for (const ReplicaId replica : finished) {
    for (const Ref& rank : replicas_.at(replica)) {
      const State& first = replicas_.at(finished[0])[rank->rank]->state;
      if (rank->state.step != end->step || rank->state.digest != first.digest)
        violations.push_back(text("replica ", rank->index, " has finished with another state"));
    }
  }
  if (policy_.checkpoints && checkpointed_ != end->step)
    violations.emplace_back("the last step was not saved");
  for (Step step = 0; step < end->step; step += parameters_.stride) {
    if (!committed_.at({step, 0})) continue;
    Samples counted;
    for (std::uint32_t rank = 0; rank < policy_.ranks; ++rank)
      std::ranges::copy(*committed_.at({step, rank}), std::back_inserter(counted));
    Samples expected(std::min(parameters_.stride, parameters_.total - step) * kGlobalBatch);
    std::iota(expected.begin(), expected.end(), step * kGlobalBatch);
    std::ranges::sort(counted);
    if (counted != expected) violations.push_back(text("step ", step, " has the wrong samples"));
  }
}

}  // namespace monarch::sim
