#include "monarch/quorum/relay.h"

#include <algorithm>
#include <utility>

namespace monarch::quorum {
namespace {

// The reports must be in the order of their ranks.
Report merged(std::vector<Report>& reports) {
  Report all = std::move(reports[0]);
  all.rank = kAllRanks;
  for (std::size_t rank = 1; rank < reports.size(); ++rank) {
    all.count += reports[rank].count;
    all.records += reports[rank].records;
  }
  return all;
}

}  // namespace

void Relay::attach(ReplicaId id) {
  detach(id);
  replicas_.emplace(id, Replica{HeartbeatMerger(ranks_)});
}

void Relay::detach(ReplicaId id) {
  const auto found = replicas_.find(id);
  if (found == replicas_.end()) return;
  await(found->second, 0);
  replicas_.erase(found);
}

void Relay::await(Replica& replica, std::uint64_t order_id) {
  if (std::exchange(replica.awaited_order, order_id) != 0) --awaited_;
  if (order_id != 0) ++awaited_;
}

void Relay::expect(const Parcel& parcel) {
  const auto found = replicas_.find(parcel.replica);
  if (found == replicas_.end() || parcel.attempt_order == 0) return;
  Replica& replica = found->second;
  // A parcel that is sent again may have been answered.
  const bool is_answered =
      replica.order_id > parcel.attempt_order ||
      (replica.order_id == parcel.attempt_order && replica.ranks_reported == ranks_);
  if (!is_answered) await(replica, parcel.attempt_order);
  has_passed_a_failure_ = false;
}

void Relay::receive(Feedback feedback, Instant now) {
  for (auto& [id, report] : feedback.reports) {
    if (const auto found = replicas_.find(id); found != replicas_.end())
      hold(found->second, std::move(report), now);
  }
  for (const auto& [id, rank, heartbeat] : feedback.beats) {
    if (const auto found = replicas_.find(id); found != replicas_.end())
      found->second.heartbeats.hear(rank, heartbeat, believed_until(now, heartbeat_interval_));
  }
}

void Relay::hold(Replica& replica, Report report, Instant now) {
  if (report.order_id < replica.order_id) return;
  if (std::exchange(replica.order_id, report.order_id) != report.order_id) {
    replica.has_reported.assign(ranks_, false);
    replica.ranks_reported = 0;
    replica.held.clear();  // the coordinator has gone on without them
  }
  if (replica.has_reported.at(report.rank)) return;
  replica.has_reported[report.rank] = true;
  // The others may wait in a collective until the coordinator has heard of the first failure.
  if (report.result == Result::failed && !std::exchange(has_passed_a_failure_, true))
    is_urgent_ = true;
  held_bytes_ += report.records.size();
  held_until_ = std::min(held_until_, now + heartbeat_interval_);
  replica.held.push_back(std::move(report));
  if (++replica.ranks_reported < ranks_) return;
  if (replica.awaited_order == 0) is_urgent_ = true;  // it heals, and is no part of the attempt
  if (replica.awaited_order <= replica.order_id) await(replica, 0);
}

bool Relay::can_merge(const std::vector<Report>& reports) const {
  return reports.size() == ranks_ && std::ranges::all_of(reports, [&](const Report& each) {
           return each.result == Result::done && each.text.empty() && each.digest.empty() &&
                  each.step == reports[0].step && each.is_last == reports[0].is_last;
         });
}

std::optional<Feedback> Relay::flush(Instant now) {
  const bool is_complete = held_until_ != kNever && awaited_ == 0;
  if (!is_urgent_ && !is_complete && held_bytes_ < kHeldBytesMax && now < due()) return {};
  const bool sends_beats = now >= beats_sent_ + heartbeat_interval_;
  if (sends_beats) beats_sent_ = now;
  Feedback feedback{id_};
  for (auto& [id, replica] : replicas_) {
    std::ranges::sort(replica.held, {}, &Report::rank);
    if (can_merge(replica.held)) {
      feedback.reports.push_back({id, merged(replica.held)});
    } else {
      for (Report& report : replica.held) feedback.reports.push_back({id, std::move(report)});
    }
    replica.held.clear();
    if (!sends_beats) continue;
    auto [heartbeat, valid_until] = replica.heartbeats.merged();
    heartbeat.waiting = heartbeat.waiting && now < valid_until;
    feedback.beats.push_back({id, kAllRanks, heartbeat});
  }
  held_bytes_ = 0;
  held_until_ = kNever;
  is_urgent_ = false;
  return feedback;
}

}  // namespace monarch::quorum
