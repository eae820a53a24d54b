#include "monarch/sim/training.h"
#include "monarch/wire/codec.h"

// This file carries parcels and feedback between the dispatcher and the ranks, as the supervisor,
// the relays' procs and the ranks' clients do.
namespace monarch::sim {

using namespace quorum;
using namespace std::chrono_literals;

void Training::in_order(Instant& last, std::function<void()> arrival) {
  last = std::max(last, timeline.now() + timeline.jitter(3ms));
  timeline.at(last, std::move(arrival));
}

void Training::at_relay(const RelayRef& relay, const std::function<void()>& action) {
  if (timeline.now() < relay->frozen_until) {
    return timeline.at(relay->frozen_until, [=, this] { at_relay(relay, action); });
  }
  action();
  if (const std::optional<Feedback> feedback = relay->relay.flush(timeline.now()))
    in_order(relay->last_sent, [this, bytes = encode(*feedback)] { receive(bytes); });
  if (std::exchange(relay->due, relay->relay.due()) != relay->due)
    timeline.at(relay->due, [=, this] { at_relay(relay, [] {}); });
}

void Training::receive(const std::string& feedback) {
  ++messages_received;
  dispatcher_.receive(decode<Feedback>(feedback), timeline.now());
  advance();
}

void Training::feed_back(const Ref& rank, const Feedback& feedback) {
  in_order(rank->last_sent, [=, this, relay = rank->relay] {
    if (!relay) return receive(encode(feedback));
    at_relay(relay, [=, this] { relay->relay.receive(feedback, timeline.now()); });
  });
}

void Training::send_parcels(RelayId route, const std::vector<Parcel>& parcels) {
  if (route == kDirect) {
    for (const Parcel& parcel : parcels) deliver(parcel, route);
    return;
  }
  const RelayRef relay = relays_.at(route);
  in_order(relay->last_received, [=, this] {
    at_relay(relay, [=, this] {
      for (const Parcel& parcel : parcels) {
        relay->relay.expect(parcel);
        deliver(parcel, route);
      }
    });
  });
}

void Training::deliver(const Parcel& parcel, RelayId route) {
  if (parcel.number == 0) return;  // ranks look at `closed_` for abandoned scopes
  for (const Ref& rank : replicas_.at(parcel.replica)) {
    in_order(rank->last_delivered[route], [=, this] {
      if (parcel.number <= rank->parcels) return;
      if (parcel.number != ++rank->parcels) violations.emplace_back("a parcel was lost");
      for (const Order& order : decode<std::vector<Order>>(parcel.orders))
        rank->inbox.push_back(order);
      later(rank, {}, [this, rank] { obey_next(rank); });
    });
  }
}

void Training::announce_route(ReplicaId replica, std::uint64_t number, const RelayRef& relay) {
  for (const Ref& rank : replicas_.at(replica)) {
    later(rank, timeline.jitter(3ms), [=, this] {
      if (number <= rank->route) return;
      rank->route = number;
      rank->relay = relay;
      if (rank->last_report) feed_back(rank, *rank->last_report);
    });
  }
}

void Training::attach(ReplicaId replica, std::uint32_t index) {
  if (replicas_per_relay == 0) return;
  RelayRef& current = sections_[index / replicas_per_relay];
  if (!current) {
    const RelayId id = ++last_route_;
    current = relays_[id] = std::make_shared<RelayProc>(RelayProc{
        id, Relay(id, policy_.ranks, policy_.heartbeat_interval(), policy_.relay_interval())});
    dispatcher_.open_relay(id);
  }
  current->replicas.insert(replica);
  in_order(current->last_received, [=, this, relay = current, number = ++last_route_] {
    at_relay(relay, [=, this] {
      relay->relay.attach(replica);
      announce_route(replica, number, relay);
    });
  });
  send_parcels(current->id, dispatcher_.route(replica, current->id));
}

void Training::forget(ReplicaId replica) {
  dispatcher_.forget(replica);
  for (const auto& entry : sections_) {
    const RelayRef relay = entry.second;
    if (relay->replicas.erase(replica) == 0) continue;
    in_order(relay->last_received,
             [=, this] { at_relay(relay, [=] { relay->relay.detach(replica); }); });
  }
}

void Training::replace_relay(RelayId id) {
  ++relays_lost;
  std::erase_if(sections_, [&](const auto& entry) { return entry.second->id == id; });
  for (const ReplicaId replica : relays_.at(id)->replicas) {
    send_parcels(kDirect, dispatcher_.route(replica, kDirect));
    announce_route(replica, ++last_route_, nullptr);
    timeline.after(100ms, [=, this] { attach(replica, replicas_.at(replica)[0]->index); });
  }
}

void Training::freeze_relay(std::uint32_t index, Duration how_long) {
  const auto found = sections_.find(index / replicas_per_relay);
  if (found == sections_.end() || timeline.now() < found->second->frozen_until) return;
  found->second->frozen_until = timeline.now() + how_long;
}

}  // namespace monarch::sim
