#include "monarch/collective/progress_stats.h"

#include "monarch/telemetry/history.h"

namespace monarch::collective {

void ProgressStats::began(const Operation& operation) {
  open_.emplace_hint(open_.end(), operation.id, Open{&operation, Clock::now()});
  collectives_ += operation.is_point_to_point() ? 0 : 1;
}

void ProgressStats::ended(const Operation& operation) {
  constexpr int kMemory = 64;          // collectives
  constexpr std::uint64_t kFirst = 3;  // two form the group, and ranks come to the next at any time
  const auto entry = open_.extract(operation.id);
  if (!entry) return;
  const Instant now = Clock::now();
  const Instant since = entry.mapped().since;
  if (!operation.is_point_to_point()) {
    if (collectives_ > kFirst && last_end_ != Instant()) {
      inside_ += now - std::max(since, last_end_) - (inside_ / kMemory);
      between_ += std::max(since, last_end_) - last_end_ - (between_ / kMemory);
    }
    last_end_ = now;
  }
  telemetry::record(telemetry::Event{.began = since,
                                     .took = now - since,
                                     .other = operation.fingerprint.bytes,
                                     .activity = telemetry::Activity::collective,
                                     .failed = !operation.error.empty()}
                        .named(name_of(operation.verb)));
}

void ProgressStats::describe(telemetry::Json& out) const {
  constexpr std::size_t kListedMax = 8;
  std::uint64_t unfinished = 0;
  for (const auto& [id, open] : open_) unfinished += open.operation->is_point_to_point() ? 0 : 1;
  std::vector<telemetry::Json> listed;
  for (const auto& [id, open] : open_) {
    if (listed.size() == kListedMax) break;
    listed.push_back(telemetry::Json()
                         .set("what", open.operation->fingerprint.describe())
                         .set("is_collective", !open.operation->is_point_to_point())
                         .set("age", Clock::now() - open.since));
  }
  out.set("begun", collectives_)
      .set("finished", collectives_ - unfinished)
      .set("open", listed)
      .set("inside", inside_)
      .set("between", between_);
}

}  // namespace monarch::collective
