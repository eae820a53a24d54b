#pragma once

#include <array>
#include <string>
#include <string_view>

#include "monarch/base/ids.h"
#include "monarch/base/time.h"
#include "monarch/io/fd.h"

// The history is what a process has done lately, in a circular buffer that its host's agent reads.
// So it can be had from a process that is frozen or dead.
namespace monarch::telemetry {

/// An activity is the kind of an event.
enum class Activity : std::uint8_t {
  call,  // from sending a request to its last reply. `other` is the inbox that it went to
  handler,
  collective,  // `other` is its bytes
  transfer,    // `other` is its bytes
  step,        // `other` is its index
  span,
  ending,  // of an actor
};

/// An event records something that has ended. `name` is cut to fit.
struct Event {
  Instant began;
  Duration took{};
  CallId call = kNoCall;  // which a call shares with its handlers
  InboxId actor{};
  std::uint64_t other = 0;
  Activity activity = Activity::span;
  bool failed = false;
  std::uint8_t owner_size = 0;  // `name` is an actor's name of this length, then the event's own
  std::array<char, 77> name{};

  Event& named(std::string_view own, std::string_view owner = {});
};

/// Past this many, the oldest are overwritten.
inline constexpr std::uint64_t kEventsMax = 16384;

/// Gives this process a new buffer, and returns its memory. A forked child has none.
io::Fd open_history();
void close_history();
/// While it is off, or there is no buffer, `record` does nothing.
void keep_history(bool on);
bool keeps_history();
/// Any thread; takes no lock.
void record(const Event& event);

/// This is the reading end of another process's buffer.
class History {
 public:
  explicit History(const io::Fd& memory);

  /// Returns how many events there have ever been.
  std::uint64_t count() const;
  /// The bytes of the `Event`s from index `first` to `end` that it still has, whole.
  std::string read(std::uint64_t first, std::uint64_t end) const;

 private:
  io::Mapping mapping_;
};

}  // namespace monarch::telemetry
