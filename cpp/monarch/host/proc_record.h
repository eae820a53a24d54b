#pragma once

#include <deque>
#include <map>
#include <optional>

#include "monarch/telemetry/history.h"
#include "monarch/telemetry/json.h"
#include "monarch/wire/control.h"

namespace monarch::host {

/// A record is what an agent knows of one rank, over all of its incarnations, without asking it.
class ProcRecord {
 public:
  /// Past this much output, the oldest is dropped.
  static constexpr std::size_t kOutputBytesMax = 128U << 10U;
  /// What is kept of an incarnation that has ended.
  static constexpr std::uint64_t kLastEventsMax = 1024;
  /// Past this many readers, all of them start again from the oldest item that is kept.
  static constexpr std::size_t kReadersMax = 64;

  void started(pid_t pid);
  void reported_in(const io::Fd& history);
  void wrote(bool is_error, std::string_view text);
  void ended(const Failure& why);

  bool is_running() const { return history_.has_value(); }
  /// Says whether a signal or a debugger has stopped it, so that it cannot answer.
  bool is_stopped() const;

  void describe(telemetry::Json& out) const;
  /// Returns the bytes of the events that the request asks for.
  std::string tell_events(const control::Inspect& request, telemetry::Json& out);
  void tell_output(const control::Inspect& request, telemetry::Json& out);

 private:
  struct Piece {
    Instant when;
    bool is_error = false;
    std::string text;
  };
  using Cursors = std::map<std::uint64_t, std::uint64_t>;

  /// The first index to give the reader, which is taken to have all up to `end` from now on.
  static std::uint64_t advance(Cursors& cursors, std::uint64_t reader, std::uint64_t end);

  pid_t pid_ = 0;
  Instant started_at_ = Clock::now();
  std::uint32_t restarts_ = 0;
  std::optional<Failure> end_;
  std::optional<telemetry::History> history_;
  std::string last_events_;
  std::uint64_t earlier_events_ = 0;  // of all incarnations that have ended
  std::deque<Piece> output_;
  std::size_t output_bytes_ = 0;
  std::uint64_t pieces_ = 0;  // ever
  Cursors event_cursors_;
  Cursors output_cursors_;
};

}  // namespace monarch::host
