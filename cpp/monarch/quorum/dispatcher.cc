#include "monarch/quorum/dispatcher.h"

#include "monarch/wire/codec.h"

namespace monarch::quorum {
namespace {

// A relay is given up after so many of its intervals, which is before its replicas count as
// stalled.
constexpr int kSilentIntervalsMax = 3;

}  // namespace

Dispatcher::Output Dispatcher::dispatch(std::vector<Order> orders, Instant now) {
  Output output;
  std::vector<std::pair<ReplicaId, Recipient*>> with_orders;
  for (Order& order : orders) {
    if (order.act == Act::committed) {
      Commit& commit = output.commit ? *output.commit : output.commit.emplace(Commit{});
      commit.until = order.until;
      commit.members.push_back(order.index);
      commit.records += order.text;
    } else if (!is_for_ranks(order.act)) {
      if (order.act == Act::start) recipients_.try_emplace(order.replica);
      output.orders.push_back(std::move(order));
    } else if (const auto found = recipients_.find(order.replica); found != recipients_.end()) {
      auto& [id, recipient] = *found;
      if (order.act == Act::abandon) {
        recipient.abandoned_scope = order.scope;
        output.parcels[recipient.relay].push_back({.replica = id, .abandoned_scope = order.scope});
      } else {
        if (recipient.orders.empty()) with_orders.emplace_back(id, &recipient);
        recipient.orders.push_back(std::move(order));
      }
    }
  }
  for (const auto& [id, recipient] : with_orders) pack(id, *recipient, output);
  output.silent_relays = find_silent_relays(now);
  return output;
}

void Dispatcher::pack(ReplicaId id, Recipient& recipient, Output& output) {
  Parcel parcel{id, ++recipient.last_number, encode(recipient.orders)};
  for (const Order& order : recipient.orders) {
    if (order.act == Act::train || order.act == Act::audit) parcel.attempt_order = order.order_id;
    if (order.task > recipient.task) {
      recipient.task = order.task;
      parcel.brings_task = output.names_a_new_task = true;
    }
  }
  recipient.orders.clear();
  output.parcels[recipient.relay].push_back(parcel);
  recipient.untaken.push_back(std::move(parcel));
}

std::vector<RelayId> Dispatcher::find_silent_relays(Instant now) {
  std::vector<RelayId> silent;
  // Cap the elapsed time, so that our own pause is not counted as their silence.
  const Duration elapsed =
      std::min(now - std::exchange(watched_, now), coordinator_.policy().heartbeat_interval());
  for (auto& [relay, silence] : silences_) {
    silence += elapsed;
    if (silence > kSilentIntervalsMax * coordinator_.policy().relay_interval())
      silent.push_back(relay);
  }
  for (const RelayId relay : silent) close_relay(relay);
  return silent;
}

void Dispatcher::receive(Feedback feedback, Instant now) {
  if (const auto found = silences_.find(feedback.relay); found != silences_.end())
    found->second = {};
  for (auto& [id, report] : feedback.reports) {
    const std::uint32_t rank = report.rank;
    coordinator_.report(id, rank, std::move(report));
  }
  for (const auto& [id, rank, heartbeat] : feedback.beats) {
    const std::uint64_t taken = coordinator_.heartbeat(id, rank, heartbeat, now);
    if (const auto found = recipients_.find(id); found != recipients_.end())
      std::erase_if(found->second.untaken,
                    [&](const Parcel& each) { return each.number <= taken; });
  }
}

std::vector<Parcel> Dispatcher::route(ReplicaId id, RelayId relay) {
  const auto found = recipients_.find(id);
  if (found == recipients_.end()) return {};
  Recipient& recipient = found->second;
  recipient.relay = relay;
  std::vector<Parcel> parcels = recipient.untaken;
  if (recipient.abandoned_scope != 0)
    parcels.push_back({.replica = id, .abandoned_scope = recipient.abandoned_scope});
  return parcels;
}

}  // namespace monarch::quorum
