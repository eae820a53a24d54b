#pragma once

#include <map>
#include <string>

#include "monarch/telemetry/json.h"

namespace monarch {

/// What one actor is running, and how its endpoints have done.
class Worklog {
 public:
  using Turn = std::uint64_t;
  static constexpr Turn kNoTurn = 0;
  /// Further methods are counted together.
  static constexpr std::size_t kMethodsMax = 256;

  Worklog(InboxId actor, std::string name) : actor_(actor), name_(std::move(name)) {}
  Worklog(const Worklog&) = delete;
  Worklog& operator=(const Worklog&) = delete;

  const std::string& name() const { return name_; }
  /// The handler that keeps the actor from its mail, if one does.
  Turn current() const { return current_.turn; }
  Instant since() const { return current_.since; }
  /// Of all that are running. Empty if none is.
  std::string_view latest_method() const;

  /// The current one must have ended, or been detached.
  Turn begin(std::string_view method, CallId call, Instant now);
  /// The current one goes on beside later ones.
  void detach();
  /// Does nothing the second time.
  void end(Turn turn, bool failed, Instant now);
  void end_all(bool failed, Instant now);

  telemetry::Json report(Instant now) const;

 private:
  struct Tally {
    std::uint64_t calls = 0;
    std::uint64_t errors = 0;
    Duration total{};
    Duration longest{};
    Duration recent{};  // a moving mean
    Instant last_end;
  };
  using Tallies = std::map<std::string, Tally, std::less<>>;
  struct Handler {
    Turn turn = kNoTurn;
    CallId call = kNoCall;
    Instant since;
    Tallies::value_type* tally = nullptr;

    std::string_view method() const { return tally->first; }
  };

  void count(const Handler& handler, bool failed, Instant now);

  InboxId actor_;
  std::string name_;
  Tallies tallies_;
  Turn last_turn_ = kNoTurn;
  Handler current_;
  std::map<Turn, Handler> detached_;
};

}  // namespace monarch
