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

void Gathers::open(const CallKey& key, const std::optional<LinkId>& back, std::uint32_t hosts,
                   std::uint32_t members_here) {
  if (hosts == 0 || is_open(key)) return;
  if (gathers_.size() >= kCallsMax) close(by_age_.begin()->second);
  gathers_[key] = {++last_serial_, back, hosts, members_here, {key}};
  by_age_.emplace_hint(by_age_.end(), last_serial_, key);
}

void Gathers::add_reply(const CallKey& key, std::optional<Run> run, Receipt receipt) {
  Answers one{key, --gathers_.at(key).members_here == 0 ? 1U : 0U};
  if (run) one.runs.push_back(std::move(*run));
  add(std::move(one), std::move(receipt));
}

void Gathers::add(Answers answers, Receipt receipt) {
  Gather& gather = gathers_.at(answers.key);
  gather.hosts -= answers.hosts_done;
  gather.batch.hosts_done += answers.hosts_done;
  for (Run& run : answers.runs) {
    gather.batch_bytes += sizeof run + run.body.size();
    gather.batch.runs.push_back(std::move(run));
  }
  gather.receipts.push_back(std::move(receipt));
  if (gather.hosts <= 0) return close(answers.key);
  if (gather.batch_bytes >= kBatchBytes) return flush(gather);
  if (gather.due != kNever) return;
  gather.due = world_.now() + kDelayMax;
  by_due_.emplace(gather.due, answers.key);
  world_.tick_by(gather.due);
}

void Gathers::flush(Gather& gather) {
  const CallKey key = gather.batch.key;
  by_due_.erase({std::exchange(gather.due, kNever), key});
  gather.batch_bytes = 0;
  Answers batch = std::exchange(gather.batch, {key});
  auto receipts = std::exchange(gather.receipts, {});
  if (batch.runs.empty() && batch.hosts_done == 0) return;
  batch.runs = merged(std::move(batch.runs));
  pass_on_(gather.back, std::move(batch), std::move(receipts));
}

void Gathers::close(CallKey key) {
  auto entry = gathers_.extract(key);
  by_age_.erase(entry.mapped().serial);
  flush(entry.mapped());
}

void Gathers::tick(Instant now) {
  while (!by_due_.empty() && by_due_.begin()->first <= now) {
    flush(gathers_.at(by_due_.begin()->second));
  }
  if (!by_due_.empty()) world_.tick_by(by_due_.begin()->first);
}

}  // namespace monarch::cluster
