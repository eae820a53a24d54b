#include "monarch/actor/handler_stats.h"

#include <algorithm>

#include "monarch/telemetry/history.h"

namespace monarch::actor {

std::string_view HandlerStats::latest_method() const {
  if (current() != kNoHandler) return current_.method();
  return detached_.empty() ? "" : detached_.rbegin()->second.method();
}

HandlerStats::HandlerId HandlerStats::begin(std::string_view method, CallId call, Instant now) {
  if (current_.totals == nullptr || current_.method() != method) {
    auto found = by_method_.find(method);
    if (found == by_method_.end()) {
      found =
          by_method_.emplace(by_method_.size() < kMethodsMax ? method : "(others)", MethodStats{})
              .first;
    }
    current_.totals = &*found;
  }
  current_ = {++last_id_, call, now, current_.totals};
  return last_id_;
}

void HandlerStats::detach() {
  if (current() != kNoHandler) detached_.emplace_hint(detached_.end(), current(), current_);
  current_.handler_id = kNoHandler;
}

void HandlerStats::end(HandlerId handler_id, bool failed, Instant now) {
  if (handler_id == kNoHandler) return;
  if (handler_id == current()) {
    count(current_, failed, now);
    current_.handler_id = kNoHandler;
  } else if (const auto entry = detached_.extract(handler_id)) {
    count(entry.mapped(), failed, now);
  }
}

void HandlerStats::end_all(bool failed, Instant now) {
  detach();
  while (!detached_.empty()) end(detached_.begin()->first, failed, now);
  telemetry::record(telemetry::Event{
      .began = now, .actor = actor_, .activity = telemetry::Activity::ending, .failed = failed}
                        .named({}, name_));
}

void HandlerStats::count(const Handler& handler, bool failed, Instant now) {
  constexpr std::uint64_t kRecentCalls = 8;
  MethodStats& totals = handler.totals->second;
  const Duration took = now - handler.since;
  ++totals.calls;
  totals.errors += failed ? 1 : 0;
  totals.total += took;
  totals.last_end = now;
  totals.longest = std::max(totals.longest, took);
  totals.recent += (took - totals.recent) / static_cast<int>(std::min(totals.calls, kRecentCalls));
  telemetry::record(telemetry::Event{.began = handler.since,
                                     .took = took,
                                     .call = handler.call,
                                     .actor = actor_,
                                     .activity = telemetry::Activity::handler,
                                     .failed = failed}
                        .named(handler.method(), name_));
}

telemetry::Json HandlerStats::report(Instant now) const {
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
  if (current() != kNoHandler) list(current_);
  for (const auto& [handler_id, handler] : detached_) {
    if (running.size() == kListedMax) break;
    list(handler);
  }
  std::vector<Json> endpoints;
  for (const auto& [method, totals] : by_method_) {
    if (totals.calls == 0) continue;
    endpoints.push_back(Json()
                            .set("method", method)
                            .set("calls", totals.calls)
                            .set("errors", totals.errors)
                            .set("total", totals.total)
                            .set("longest", totals.longest)
                            .set("recent", totals.recent)
                            .set("ago", now - totals.last_end));
  }
  return Json()
      .set("id", actor_)
      .set("name", name_)
      .set("running", running)
      .set("concurrent", detached_.size())
      .set("endpoints", endpoints);
}

}  // namespace monarch::actor
