#pragma once

#include <string>
#include <variant>
#include <vector>

#include "monarch/base/error.h"
#include "monarch/base/ids.h"
#include "monarch/base/limits.h"
#include "monarch/shape/extent.h"
#include "monarch/wire/failure.h"

// What a proc and a host agent say to each other, over a Unix socket.
namespace monarch::control {

/// Tells a started process which descriptor leads to its agent.
inline constexpr const char* kDescriptorVariable = "MONARCH_CONTROL_FD";
inline constexpr int kDescriptor = 3;

/// The controller is rank 0 of this mesh of its host.
inline constexpr MeshId kControllerMesh{1};

/// Linux's list syntax, such as "0-3,8". Empty means unbound.
struct Binding {
  std::string cpus;
  std::string cpu_nodes;
  std::string memory_nodes;

  MONARCH_FIELDS(cpus, cpu_nodes, memory_nodes)
};

struct Command {
  std::string program;
  std::vector<std::string> arguments;    // from argv[0]
  std::vector<std::string> environment;  // NAME=value
  std::string directory;
  Binding binding;
  /// The program is a warm template. For each descriptor that it reads from its own
  /// socket, it forks a proc for that descriptor and writes a packet with a `Forked`.
  bool is_template = false;

  MONARCH_FIELDS(program, arguments, environment, directory, binding, is_template)
};

struct Forked {
  std::int32_t pid = 0;  // 0 if it failed
  std::string error;

  MONARCH_FIELDS(pid, error)
};

struct Hello {
  std::uint32_t version = 0;

  MONARCH_FIELDS(version)
};

struct SpawnProcs {
  MeshId mesh{};
  ProcId owner;  // the procs are stopped when it ends
  std::string name;
  Extent extent;
  std::vector<Command> commands;  // one for all ranks, or one for each
  Limits limits;
  std::string setup;  // for the procs' program; the runtime does not read it

  MONARCH_FIELDS(mesh, owner, name, extent, commands, limits, setup)
};

/// Carries a link's descriptors, to the agent and on to `to`. The dialler is told when `to` ends.
struct Dial {
  ProcId from;
  ProcId to;

  MONARCH_FIELDS(from, to)
};

/// The exit that follows is on purpose.
struct Leaving {
  std::string reason;

  MONARCH_FIELDS(reason)
};

struct KillProcs {
  MeshId mesh{};

  MONARCH_FIELDS(mesh)
};

using ToAgent = std::variant<Hello, SpawnProcs, Dial, Leaving, KillProcs>;

/// The first packet that a proc gets.
struct Welcome {
  std::uint32_t version = 0;
  ProcId proc;
  Limits limits;
  std::string setup;

  MONARCH_FIELDS(version, proc, limits, setup)
};

/// Sent after the proc was reaped, its descendants were ended and its dials were passed on.
struct Lost {
  ProcId proc;
  Failure failure;

  MONARCH_FIELDS(proc, failure)
};

struct Stop {
  std::string reason;

  MONARCH_FIELDS(reason)
};

using FromAgent = std::variant<Dial, Lost, Stop>;

/// The abstract socket on which an agent takes dials from other controllers' procs.
inline std::string socket_name(HostId host) {
  return "monarch-" + std::to_string(static_cast<std::uint64_t>(host));
}

/// Throws unless one host can be asked for this many procs.
inline void check_proc_count(const Extent& extent) {
  constexpr Index kProcsMax = 1024;
  if (extent.count() >= 1 && extent.count() <= kProcsMax) return;
  throw Error(Code::invalid_argument, "a mesh of ", extent.to_string(), " has ", extent.count(),
              " procs, but a host takes 1 to ", kProcsMax, " for each mesh");
}

}  // namespace monarch::control
