#include "monarch/cluster/reply_aggregator.h"

#include <algorithm>

namespace monarch::cluster {
namespace {

std::vector<Run> merged(std::vector<Run> runs) {
  std::ranges::stable_sort(runs, {}, &Run::rank);
  std::vector<Run> longer;
  for (Run& run : runs) {
    Run* last = longer.empty() ? nullptr : &longer.back();
    if (last != nullptr && last->rank + last->count == run.rank && last->status == run.status &&
        last->body == run.body) {
      last->count += run.count;
      last->flags |= run.flags;
    } else {
      longer.push_back(std::move(run));
    }
  }
  return longer;
}

}  // namespace

void ReplyAggregator::open(const CallKey& key, const std::optional<LinkId>& back,
                           std::uint32_t hosts, std::uint32_t members_here) {
  if (hosts == 0 || is_open(key)) return;
  if (aggregations_.size() >= kCallsMax) close(by_age_.begin()->second);
  aggregations_[key] = {++last_serial_, back, hosts, members_here, {key}};
  by_age_.emplace_hint(by_age_.end(), last_serial_, key);
}

void ReplyAggregator::add_reply(const CallKey& key, std::optional<Run> run, Receipt receipt) {
  ReplyBatch one{key, --aggregations_.at(key).members_here == 0 ? 1U : 0U};
  if (run) one.runs.push_back(std::move(*run));
  add(std::move(one), std::move(receipt));
}

void ReplyAggregator::add(ReplyBatch replies, Receipt receipt) {
  Aggregation& aggregation = aggregations_.at(replies.key);
  aggregation.hosts -= replies.hosts_done;
  aggregation.batch.hosts_done += replies.hosts_done;
  for (Run& run : replies.runs) {
    aggregation.batch_bytes += sizeof run + run.body.size();
    aggregation.batch.runs.push_back(std::move(run));
  }
  aggregation.receipts.push_back(std::move(receipt));
  if (aggregation.hosts <= 0) return close(replies.key);
  if (aggregation.batch_bytes >= kBatchBytes) return flush(aggregation);
  if (aggregation.due != kNever) return;
  aggregation.due = environment_.now() + kDelayMax;
  by_due_.emplace(aggregation.due, replies.key);
  environment_.tick_by(aggregation.due);
}

void ReplyAggregator::flush(Aggregation& aggregation) {
  const CallKey key = aggregation.batch.key;
  by_due_.erase({std::exchange(aggregation.due, kNever), key});
  aggregation.batch_bytes = 0;
  ReplyBatch batch = std::exchange(aggregation.batch, {key});
  auto receipts = std::exchange(aggregation.receipts, {});
  if (batch.runs.empty() && batch.hosts_done == 0) return;
  batch.runs = merged(std::move(batch.runs));
  pass_on_(aggregation.back, std::move(batch), std::move(receipts));
}

void ReplyAggregator::close(CallKey key) {
  auto entry = aggregations_.extract(key);
  by_age_.erase(entry.mapped().serial);
  flush(entry.mapped());
}

void ReplyAggregator::tick(Instant now) {
  while (!by_due_.empty() && by_due_.begin()->first <= now) {
    flush(aggregations_.at(by_due_.begin()->second));
  }
  if (!by_due_.empty()) environment_.tick_by(by_due_.begin()->first);
}

}  // namespace monarch::cluster
