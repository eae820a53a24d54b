#pragma once

#include <map>
#include <string>

#include "monarch/telemetry/json.h"

namespace monarch::actor {

/// This tracks which handlers one actor is running, and the counts and times of its endpoints.
class HandlerStats {
 public:
  using HandlerId = std::uint64_t;
  static constexpr HandlerId kNoHandler = 0;
  /// Further methods are counted together.
  static constexpr std::size_t kMethodsMax = 256;

  HandlerStats(InboxId actor, std::string name) : actor_(actor), name_(std::move(name)) {}
  HandlerStats(const HandlerStats&) = delete;
  HandlerStats& operator=(const HandlerStats&) = delete;

  const std::string& name() const { return name_; }
  /// The handler that keeps the actor from its mail, if one does.
  HandlerId current() const { return current_.handler_id; }
  Instant since() const { return current_.since; }
  /// Returns the method of the newest handler that is running. Empty if none is.
  std::string_view latest_method() const;

  /// Starts a handler. The current one must have ended, or been detached.
  HandlerId begin(std::string_view method, CallId call, Instant now);
  /// Lets the current handler go on beside later ones.
  void detach();
  /// Ends a handler. It does nothing the second time.
  void end(HandlerId handler_id, bool failed, Instant now);
  void end_all(bool failed, Instant now);

  telemetry::Json report(Instant now) const;

 private:
  struct MethodStats {
    std::uint64_t calls = 0;
    std::uint64_t errors = 0;
    Duration total{};
    Duration longest{};
    Duration recent{};  // a moving mean
    Instant last_end;
  };
  using StatsByMethod = std::map<std::string, MethodStats, std::less<>>;
  struct Handler {
    HandlerId handler_id = kNoHandler;
    CallId call = kNoCall;
    Instant since;
    StatsByMethod::value_type* totals = nullptr;

    std::string_view method() const { return totals->first; }
  };

  void count(const Handler& handler, bool failed, Instant now);

  InboxId actor_;
  std::string name_;
  StatsByMethod by_method_;
  HandlerId last_id_ = kNoHandler;
  Handler current_;
  std::map<HandlerId, Handler> detached_;
};

}  // namespace monarch::actor
