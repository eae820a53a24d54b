#pragma once

#include <string>
#include <variant>
#include <vector>

#include "monarch/base/ids.h"
#include "monarch/base/time.h"

// These are the messages between a buffer's owner and its users.
namespace monarch::rdma {

/// A handle names a registered buffer. Its id is random, so that no other ever has it, even after a
/// restart.
struct Handle {
  ProcId owner;
  std::uint64_t id = 0;
  std::uint64_t size = 0;
  bool writable = true;
  bool on_gpu = false;

  MONARCH_FIELDS(owner, id, size, writable, on_gpu)
};

/// A range is a run of bytes in a registered buffer.
struct Range {
  std::uint64_t id = 0;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;

  MONARCH_FIELDS(id, offset, size)
};

/// A route is the means by which a transfer's bytes travel.
enum class Route : std::uint8_t { copy, process_vm, gpu_ipc, shared_memory, ucx, tls, relay };

// To the owner's `kRdmaInbox`. A reply with `Status::raised` holds the reason.

/// This asks where to dial the owner, and is answered with a `Location`. A TCP port is opened only
/// if the asker is on another host.
struct Locate {
  std::string address;  // the asker's

  MONARCH_FIELDS(address)
};

/// A location says how the owner can be reached.
struct Location {
  std::string address;  // to dial
  std::string machine;  // empty unless only that machine can reach the address
  bool has_ucx = false;
  Duration clock{};  // the owner's

  MONARCH_FIELDS(address, machine, has_ucx, clock)
};

/// This drops a buffer. It is answered when no transfer uses the memory any more.
struct Drop {
  std::uint64_t id = 0;

  MONARCH_FIELDS(id)
};

/// This carries a copy as an ordinary message, for a host that cannot be dialled. A read is
/// answered with its bytes.
struct RelayedCopy {
  Range range;
  bool writes = false;
  Duration deadline{};  // on the owner's clock
  std::string bytes;

  MONARCH_FIELDS(range, writes, deadline, bytes)
};

using OwnerRequest = std::variant<Locate, Drop, RelayedCopy>;
inline constexpr std::size_t kRelayBytesMax = 4U << 20U;

// The requests below go over a pipe. Each is answered with a `Grant`.

/// This sets up UCX for the pipe. The dialler then sends one byte through it.
struct UcxPairing {
  std::string ucx_address;

  MONARCH_FIELDS(ucx_address)
};

/// This keeps the ranges from being dropped, until the `StartCopy` that follows has been answered.
struct PinRequest {
  std::vector<Range> ranges;
  bool writes = false;
  bool wants_places = false;

  MONARCH_FIELDS(ranges, writes, wants_places)
};

/// This starts the copy of the pinned ranges. The bytes follow it, unless the asker has copied them
/// itself.
struct StartCopy {
  Route route = Route::copy;
  Duration deadline{};  // on the owner's clock

  MONARCH_FIELDS(route, deadline)
};

/// This says where a pinned range lies, for a direct copy on one host.
struct RemoteMemory {
  std::uint64_t address = 0;
  std::string shared;  // for memory on a GPU

  MONARCH_FIELDS(address, shared)
};

/// A grant is the owner's answer on a pipe.
struct Grant {
  std::string refusal;
  Duration clock{};
  std::vector<RemoteMemory> places;
  std::string ucx_address;

  MONARCH_FIELDS(refusal, clock, places, ucx_address)
};

using PipeRequest = std::variant<UcxPairing, PinRequest, StartCopy>;
/// So that a `PinRequest` and its `Grant` each fit in a frame.
inline constexpr std::size_t kRangesMax = 256;

inline Duration clock_reading() { return Clock::now().time_since_epoch(); }

}  // namespace monarch::rdma
