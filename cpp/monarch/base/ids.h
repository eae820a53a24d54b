#pragma once

#include <compare>
#include <cstdint>

#include "monarch/base/fields.h"

namespace monarch {

enum class HostId : std::uint64_t {};
enum class MeshId : std::uint64_t {};   // of a proc mesh
enum class InboxId : std::uint64_t {};  // of a channel, or of every actor of one actor mesh
enum class CallId : std::uint64_t {};

/// Every proc has a root actor. In the controller, that is the user's script.
inline constexpr InboxId kRootInbox{0};
/// Marks a message that wants no reply.
inline constexpr CallId kNoCall{0};

/// Names something that a thread can wait for: a call's replies, an inbox's mail, room to send.
enum class Signal : std::uint64_t {};
inline constexpr Signal kRoomToSend{1};
constexpr Signal signal_of(InboxId id) { return Signal{static_cast<std::uint64_t>(id)}; }
constexpr Signal signal_of(CallId id) { return Signal{static_cast<std::uint64_t>(id)}; }

struct ProcId {
  HostId host{};
  MeshId mesh{};
  std::uint32_t rank = 0;

  auto operator<=>(const ProcId&) const = default;
  MONARCH_FIELDS(host, mesh, rank)
};

struct Address {
  ProcId proc;
  InboxId inbox{};

  auto operator<=>(const Address&) const = default;
  MONARCH_FIELDS(proc, inbox)
};

/// Counts up from a random start, so ids differ between procs and sort by age within one.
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
