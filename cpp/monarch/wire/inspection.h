#pragma once

#include <optional>
#include <string>
#include <vector>

#include "monarch/base/ids.h"
#include "monarch/base/ranges.h"

// These are the questions about a running job, and their answers. A host's agent answers for all of
// its processes.
namespace monarch::control {

/// A topic says what an inspection asks for.
enum class Topic : std::uint8_t {
  host,    // what the agent knows by itself
  procs,   // that, and what each process says
  events,  // `telemetry::Event`s
  output,
};

/// This asks for an inspection. Any process of this user may send it to an agent, which sends it on
/// to each of its own processes. It is answered with `Done`: by a process with its
/// `InspectionResult`, and by the agent with a list of them.
struct Inspect {
  CallId call{};
  Topic topic = Topic::host;
  std::optional<MeshId> mesh;  // without one, all
  Ranges ranks;                // empty for all
  /// With `procs`, for the program in each: its root inbox gets it as a notice.
  std::string question;
  /// If the program does not answer, the process has its crash handler write the stacks.
  bool wants_stacks = false;
  /// If not 0, only the events or output that this reader has not yet been given.
  std::uint64_t reader = 0;
  /// Only this many of each process's newest events, or pieces of output, are given.
  std::uint64_t count_max = UINT64_MAX;

  MONARCH_FIELDS(call, topic, mesh, ranks, question, wants_stacks, reader, count_max)
};

/// An inspection result describes one process. The first in an agent's list has the gateway's id,
/// and describes the host.
struct InspectionResult {
  ProcId proc;
  std::string outside;  // JSON, from the agent
  std::string inside;   // JSON, from its runtime. Empty if that did not answer
  std::string data;     // its program's answer, its stacks or its events

  MONARCH_FIELDS(proc, outside, inside, data)
};

}  // namespace monarch::control
