#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "monarch/base/error.h"
#include "monarch/base/ids.h"
#include "monarch/base/limits.h"
#include "monarch/shape/extent.h"
#include "monarch/wire/failure.h"
#include "monarch/wire/inspection.h"
#include "monarch/wire/key.h"

// These are the messages between a proc and its host agent, over a Unix socket, and the requests
// for a gateway.
namespace monarch::control {

/// Tells a started process which descriptor leads to its agent.
inline constexpr const char* kDescriptorVariable = "MONARCH_CONTROL_FD";
inline constexpr int kDescriptor = 3;

/// A binding pins a proc to CPUs and NUMA nodes, in Linux's list syntax, such as "0-3,8". Empty
/// means unbound.
struct Binding {
  std::string cpus;
  std::string cpu_nodes;
  std::string memory_nodes;

  MONARCH_FIELDS(cpus, cpu_nodes, memory_nodes)
};

/// A command says how to start a proc. For another host, `environment` is added to the worker's,
/// and the worker fills in whatever is empty of the program, the first two arguments and the
/// directory.
struct Command {
  std::string program;
  std::vector<std::string> arguments;    // from argv[0]
  std::vector<std::string> environment;  // NAME=value
  std::string directory;
  Binding binding;
  /// The program is a warm template. For each packet that it reads from its own socket, it forks a
  /// proc with the packet's descriptors (control, stdout, stderr) and answers with a `Forked`.
  bool is_template = false;

  MONARCH_FIELDS(program, arguments, environment, directory, binding, is_template)
};

/// This is a template's answer to a request to fork.
struct Forked {
  std::int32_t pid = 0;  // 0 if it failed
  std::string error;

  MONARCH_FIELDS(pid, error)
};

/// A restart policy says whether and when a dead rank is replaced.
struct Restart {
  std::uint32_t restarts_max = 0;  // for each rank, in any span of `within`
  Duration within{};
  Duration backoff{};     // before the first restart of a span; it doubles for each next
  bool together = false;  // one death replaces every proc of the mesh

  MONARCH_FIELDS(restarts_max, within, backoff, together)
};

/// These options say how the agent treats a mesh's stdout and stderr.
struct OutputOptions {
  bool mark_lines = true;
  std::uint32_t tail_lines = 5;  // of each stream, for a report
  std::string directory;         // for a copy in files; empty for none

  MONARCH_FIELDS(mark_lines, tail_lines, directory)
};

/// A hello is the first packet that an agent gets from a process. The controller's carries the
/// socket on which it takes `Output`, and then the listening socket for guests (processes of other
/// controllers), which can be dialled before the agent has started. The last descriptor of a
/// controller's or a proc's hello is its history, which a process that only inspects others leaves
/// out.
struct Hello {
  std::uint32_t version = 0;

  MONARCH_FIELDS(version)
};

/// This asks an agent to start its host's share of a proc mesh.
struct SpawnProcs {
  std::string name;
  std::vector<Command> commands;  // which the ranks take in turn
  Limits limits;
  std::string setup;  // for the procs' program; the runtime does not read it
  Restart restart;
  OutputOptions output;
  ProcId owner;
  Members procs;            // of which an agent starts those on its host
  std::uint32_t round = 0;  // how often the ranks have restarted together
  Ranges ended;             // for a spare: ranks that are not started again
  Failure why_ended;

  MONARCH_FIELDS(name, commands, limits, setup, restart, output, owner, procs, round, ended,
                 why_ended)
};

/// This tells an agent that a rank on another host has died, in a mesh whose ranks restart
/// together.
struct Regroup {
  MeshId mesh{};
  std::uint32_t round = 0;  // to go on to. A host that is there already does nothing
  std::string reason;

  MONARCH_FIELDS(mesh, round, reason)
};

/// A lease is the heartbeat from a worker's gateway to its agent. After `beats` intervals without
/// another, the agent kills every proc and exits: the host has been given up, and replacements may
/// be at work.
struct Lease {
  Duration interval{};
  std::uint32_t beats = 0;

  MONARCH_FIELDS(interval, beats)
};

/// This tells an agent, from a gateway, that a mesh's owner has ended.
struct Orphan {
  MeshId mesh{};

  MONARCH_FIELDS(mesh)
};

/// A dial carries a link's descriptors, to the agent and on to `to`. Each end is told when the
/// other ends.
struct Dial {
  ProcId from;
  ProcId to;

  MONARCH_FIELDS(from, to)
};

/// This acknowledges the news of a restart. Dials sent before it were meant for the dead proc.
struct Heard {
  ProcId proc;

  MONARCH_FIELDS(proc)
};

/// This says that the proc's coming exit is on purpose.
struct Leaving {
  std::string reason;

  MONARCH_FIELDS(reason)
};

/// This says that the mesh is stopping, so nothing in it is restarted any more.
struct EndProcs {
  MeshId mesh{};
  bool by_force = false;

  MONARCH_FIELDS(mesh, by_force)
};

/// This is an owner's request to kill one proc. It counts as a death.
struct EndProc {
  ProcId proc;
  std::string reason;

  MONARCH_FIELDS(proc, reason)
};

/// This asks for a signal to be sent to procs. It is answered with `Done`.
struct SignalProcs {
  CallId call{};
  Members procs;
  std::int32_t signal = 0;

  MONARCH_FIELDS(call, procs, signal)
};

/// This is the controller's request for pending output. It is answered with an `Output`, behind all
/// that the procs have written.
struct FlushOutput {
  CallId call{};
  bool ends_merging_windows = true;

  MONARCH_FIELDS(call, ends_merging_windows)
};

/// This turns on the merging of output: lines that differ only in their digits are counted, and
/// shown once for each window.
struct MergeLines {
  MeshId mesh{};
  Duration window{};  // 0 turns it off

  MONARCH_FIELDS(mesh, window)
};

/// This is a line of the runtime's own, for the agent to show to the user.
struct Warn {
  std::string line;

  MONARCH_FIELDS(line)
};

/// This carries another host's output to the controller's agent. It is answered with `Done` when it
/// has room again.
struct Show {
  CallId call{};
  HostId host{};
  bool is_error = false;
  std::string text;

  MONARCH_FIELDS(call, host, is_error, text)
};

/// This says that the procs are about to be ended. It is answered with `Done` when each is `Ready`,
/// or has ended.
struct Preempt {
  CallId call{};
  std::int32_t signal = 0;

  MONARCH_FIELDS(call, signal)
};

/// This answers a `Notice`: the proc has no more need of the rest of the job.
struct Ready {
  bool cleans_up = false;  // so it gets the rest of its grace to stop in

  MONARCH_FIELDS(cleans_up)
};

/// This answers the request that named `call`.
struct Done {
  CallId call{};
  std::string body;

  MONARCH_FIELDS(call, body)
};

using ToAgent =
    std::variant<Hello, SpawnProcs, Regroup, Lease, Orphan, Dial, Heard, Leaving, EndProcs, EndProc,
                 SignalProcs, FlushOutput, MergeLines, Warn, Show, Preempt, Ready, Inspect, Done>;

/// A group is the workers that were attached together. They have a tree of their own.
struct Group {
  HostIndex first = 0;
  HostIndex count = 0;
  HostIndex via = 0;      // the host above its tree
  std::string addresses;  // one on each line
  HostIndex spares = 0;   // the last of `count`
  Duration liveness_timeout{};
  Duration attach_timeout{};
  std::string key_fingerprint;
  bool refillable = false;  // the controller can get further workers

  MONARCH_FIELDS(first, count, via, addresses, spares, liveness_timeout, attach_timeout,
                 key_fingerprint, refillable)
};

/// This is the controller's request to its own gateway to add workers to the job.
struct Attach {
  Group group;
  Key key;

  MONARCH_FIELDS(group, key)
};

/// This is the controller's request to its own gateway to remove hosts from the job.
struct Release {
  Ranges hosts;
  Failure failure;

  MONARCH_FIELDS(hosts, failure)
};

/// This tells a worker to exit once it has been released.
struct Retire {
  MONARCH_FIELDS()
};

/// This tells the controller's gateway, from any proc, to ask for a new worker if one of these
/// hosts is lost.
struct Keep {
  Ranges hosts;

  MONARCH_FIELDS(hosts)
};

/// This is the controller's new worker for a vacant host.
struct Refill {
  HostIndex host = 0;
  std::string address;

  MONARCH_FIELDS(host, address)
};

/// This asks the controller's gateway about the job's workers. It is answered with a list of one
/// `InspectionResult`.
struct ListWorkers {
  MONARCH_FIELDS()
};

using ToGateway = std::variant<ToAgent, Attach, Release, Retire, Keep, Refill, ListWorkers>;

/// This is what a gateway is started with.
struct GatewaySetup {
  std::string language;  // such as "Python 3.12". A worker takes only controllers of its own
  Command command;       // that starts a proc here
  Key key;               // a worker's

  MONARCH_FIELDS(language, command, key)
};

/// A welcome is the first packet that a proc gets. It carries the descriptor of its black box.
struct Welcome {
  std::uint32_t version = 0;
  ProcId proc;
  Limits limits;
  std::string setup;
  std::string scratch;  // a folder that is removed when the job ends

  MONARCH_FIELDS(version, proc, limits, setup, scratch)
};

/// A proc loss is the end of one proc, with its cause.
struct ProcLoss {
  ProcId proc;
  Failure failure;

  MONARCH_FIELDS(proc, failure)
};

/// This announces that procs have ended. It is sent after they were reaped, their descendants were
/// ended and their dials were passed on. Procs that restart together are in one packet, so that no
/// call falls between their ends.
struct Lost {
  std::vector<ProcLoss> losses;

  MONARCH_FIELDS(losses)
};

/// This tells a proc to stop its actors and exit.
struct Stop {
  std::string reason;
  Duration timeout{};

  MONARCH_FIELDS(reason, timeout)
};

/// A notice warns a proc of a pre-emption. The proc is killed after `grace`.
struct Notice {
  std::int32_t signal = 0;
  Duration grace{};

  MONARCH_FIELDS(signal, grace)
};

using FromAgent = std::variant<Dial, Lost, Stop, Done, Notice, Inspect>;

/// This is what procs have written, marked and ready to show.
struct Output {
  bool is_error = false;  // stderr
  std::string text;
  CallId flushed = kNoCall;

  MONARCH_FIELDS(is_error, text, flushed)
};

/// The abstract socket on which an agent takes dials from other controllers' procs.
inline std::string socket_name(HostId host) {
  return "monarch-" + std::to_string(static_cast<std::uint64_t>(host));
}

/// Throws unless each of `hosts` can be asked for its share of these procs.
inline void check_proc_count(const Extent& extent, Index hosts = 1) {
  constexpr Index kProcsMax = 1024;
  const Index each = extent.count() / hosts;
  if (each < 1 || each > kProcsMax) {
    throw Error(Code::invalid_argument, "a mesh of ", extent.to_string(), " has ", each,
                " procs on each host, but a host takes 1 to ", kProcsMax, " for each mesh");
  }
  if (extent.count() > INT32_MAX) {
    throw Error(Code::invalid_argument, "a mesh takes at most ", INT32_MAX, " procs");
  }
}

}  // namespace monarch::control
