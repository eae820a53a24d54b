#pragma once

#include <compare>
#include <cstdint>

#include "monarch/base/fields.h"

namespace monarch {

enum class HostId : std::uint64_t {};
enum class MeshId : std::uint64_t {};   // of a proc mesh
enum class InboxId : std::uint64_t {};  // of a channel, or of every actor of one actor mesh
enum class CallId : std::uint64_t {};

/// A `HostId` is its job's random number above its index in the job. The controller's host is 0.
using HostIndex = std::uint32_t;
inline constexpr HostIndex kHostsMax = 1U << 24U;
constexpr HostIndex index_of(HostId host) { return static_cast<std::uint64_t>(host) % kHostsMax; }
constexpr HostId host_at(HostId of_job, std::uint64_t index) {
  return HostId{static_cast<std::uint64_t>(of_job) - index_of(of_job) + (index % kHostsMax)};
}
constexpr bool of_one_job(HostId one, HostId other) { return host_at(one, 0) == host_at(other, 0); }

/// The controller is rank 0 of `kControllerMesh`. In `kGatewayMesh`, a gateway's rank is its host's
/// index.
inline constexpr MeshId kControllerMesh{1};
inline constexpr MeshId kGatewayMesh{2};

/// Every proc has a root actor. In the controller, that is the user's script.
inline constexpr InboxId kRootInbox{0};
/// Where a proc takes requests about its RDMA buffers. Until it is opened, it refuses them.
inline constexpr InboxId kRdmaInbox{2};
/// Marks a message that wants no reply.
inline constexpr CallId kNoCall{0};

/// Set in the id of a call that the runtime acts on itself, with no thread waiting for the replies.
inline constexpr std::uint64_t kUnawaitedCall = 1ULL << 63U;

/// A signal names something that a thread can wait for: a call's replies, an inbox's mail, or room
/// to send.
enum class Signal : std::uint64_t {};
inline constexpr Signal kRoomToSend{1};
constexpr Signal signal_of(InboxId id) { return Signal{static_cast<std::uint64_t>(id)}; }
constexpr Signal signal_of(CallId id) { return Signal{static_cast<std::uint64_t>(id)}; }

/// A proc id names one rank of a proc mesh. A replacement has the same id.
struct ProcId {
  HostId host{};
  MeshId mesh{};
  std::uint32_t rank = 0;

  bool operator==(const ProcId&) const = default;
  /// The procs of a mesh sort together.
  auto operator<=>(const ProcId& other) const {
    return std::tie(mesh, host, rank) <=> std::tie(other.mesh, other.host, other.rank);
  }
  MONARCH_FIELDS(host, mesh, rank)
};

/// The proc through which all others on `host` reach the rest of the job.
constexpr ProcId gateway_of(HostId host) { return {host, kGatewayMesh, index_of(host)}; }

/// An address names one inbox of one proc.
struct Address {
  ProcId proc;
  InboxId inbox{};

  auto operator<=>(const Address&) const = default;
  MONARCH_FIELDS(proc, inbox)
};

/// An id source counts up from a random start, so ids differ between procs and sort by age within
/// one.
class IdSource {
 public:
  explicit IdSource(std::uint64_t random) : last_((random >> 2U) | (1ULL << 62U)) {}

  template <class Id>
  Id next() {
    return Id{++last_};
  }

 private:
  std::uint64_t last_;
};

}  // namespace monarch
