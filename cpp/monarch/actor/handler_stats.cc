#include "monarch/actor/handler_stats.h"

#include <algorithm>

#include "monarch/telemetry/history.h"

namespace monarch {

std::string_view Worklog::latest_method() const {
  if (current() != kNoTurn) return current_.method();
  return detached_.empty() ? "" : detached_.rbegin()->second.method();
}

Worklog::Turn Worklog::begin(std::string_view method, CallId call, Instant now) {
  if (current_.tally == nullptr || current_.method() != method) {
    auto found = tallies_.find(method);
    if (found == tallies_.end()) {
      found = tallies_.emplace(tallies_.size() < kMethodsMax ? method : "(others)", Tally{}).first;
    }
    current_.tally = &*found;
  }
  current_ = {++last_turn_, call, now, current_.tally};
  return last_turn_;
}

void Worklog::detach() {
  if (current() != kNoTurn) detached_.emplace_hint(detached_.end(), current(), current_);
  current_.turn = kNoTurn;
}

void Worklog::end(Turn turn, bool failed, Instant now) {
  if (turn == kNoTurn) return;
  if (turn == current()) {
    count(current_, failed, now);
    current_.turn = kNoTurn;
  } else if (const auto entry = detached_.extract(turn)) {
    count(entry.mapped(), failed, now);
  }
}

void Worklog::end_all(bool failed, Instant now) {
  detach();
  while (!detached_.empty()) end(detached_.begin()->first, failed, now);
  telemetry::record(telemetry::Event{
      .began = now, .actor = actor_, .activity = telemetry::Activity::ending, .failed = failed}
                        .named({}, name_));
}

void Worklog::count(const Handler& handler, bool failed, Instant now) {
  constexpr std::uint64_t kRecentCalls = 8;
  Tally& tally = handler.tally->second;
  const Duration took = now - handler.since;
  ++tally.calls;
  tally.errors += failed ? 1 : 0;
  tally.total += took;
  tally.last_end = now;
  tally.longest = std::max(tally.longest, took);
  tally.recent += (took - tally.recent) / static_cast<int>(std::min(tally.calls, kRecentCalls));
  telemetry::record(telemetry::Event{.began = handler.since,
                                     .took = took,
                                     .call = handler.call,
                                     .actor = actor_,
                                     .activity = telemetry::Activity::handler,
                                     .failed = failed}
                        .named(handler.method(), name_));
}

telemetry::Json Worklog::report(Instant now) const {
  using telemetry::Json;
  constexpr std::size_t kListedMax = 32;
  std::vector<Json> running;
  const auto list = [&](const Handler& handler) {
    running.push_back(Json()
                          .set("method", handler.method())
                          .set("call", handler.call)
                          .set("age", now - handler.since)
                          .set("blocks", &handler == &current_));
  };
  if (current() != kNoTurn) list(current_);
  for (const auto& [turn, handler] : detached_) {
    if (running.size() == kListedMax) break;
    list(handler);
  }
  std::vector<Json> endpoints;
  for (const auto& [method, tally] : tallies_) {
    if (tally.calls == 0) continue;
    endpoints.push_back(Json()
                            .set("method", method)
                            .set("calls", tally.calls)
                            .set("errors", tally.errors)
                            .set("total", tally.total)
                            .set("longest", tally.longest)
                            .set("recent", tally.recent)
                            .set("ago", now - tally.last_end));
  }
  return Json()
      .set("id", actor_)
      .set("name", name_)
      .set("running", running)
      .set("concurrent", detached_.size())
      .set("endpoints", endpoints);
}

}  // namespace monarch
