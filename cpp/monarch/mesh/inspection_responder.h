#pragma once

#include <map>

#include "monarch/io/event_loop.h"
#include "monarch/supervision/node.h"

namespace monarch {

/// The responder answers the agent's inspections of this process. It works on the I/O thread, so a
/// program that is stuck, or holds the GIL, costs only its own part of the answer. Use it under the
/// runtime's lock.
class InspectionResponder {
 public:
  /// A program that has not answered by then is said to be silent.
  static constexpr Duration kProgramTimeout = std::chrono::milliseconds(400);

  InspectionResponder(io::EventLoop& loop, supervision::Node& node)
      : node_(node), timer_(loop, [this] { tick(); }) {}

  /// From now on the root inbox gets each question, as a notice. On `signal`, the program's handler
  /// writes its stacks to the descriptor that this returns.
  int introduce_program(int signal);
  /// Names the calling thread, so that its stack can be shown with its actor. An empty name forgets
  /// the calling thread.
  void name_thread(std::string name);

  void ask(const control::Inspect& request);
  void program_answered(CallId call, std::string answer);

 private:
  struct Asked {
    Instant deadline;
    bool wants_stacks = false;
  };

  void tick();
  void answer(CallId call, bool is_silent, std::string data);
  std::string dump_stacks() const;

  supervision::Node& node_;
  io::Timer timer_;
  int dump_signal_ = 0;
  io::Fd dump_;
  std::map<std::uint64_t, std::string> thread_names_;
  std::map<CallId, Asked> asked_;
};

}  // namespace monarch
