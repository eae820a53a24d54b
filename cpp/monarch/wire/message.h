#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "monarch/base/buffer.h"
#include "monarch/base/error.h"
#include "monarch/base/ids.h"
#include "monarch/base/time.h"
#include "monarch/wire/members.h"

namespace monarch {

/// The kind of a message between procs says what it is for. Only a `request` needs credit.
enum class Kind : std::uint8_t {
  request,    // to an actor (route: Route) or a channel (no route)
  reply,      // to a call. With `mark`, the same from that many ranks, starting at `rank`
  credit,     // the inbox has been read up to `mark`
  cancel,     // the caller no longer wants `call`
  probe,      // reply once the inbox exists, with a line on what it is doing
  closed,     // the inbox is gone (route: Failure)
  returned,   // a request that wanted no reply found no inbox (route: Returned)
  spawn,      // route: Birth; body: what to construct
  stop,       // route: StopRequest
  stop_proc,  // route: StopRequest
  failed,     // to an owner (route: Failure)
  finished,   // to an owner: the actor has cleaned up
  marker,     // reply once all mail before it has been read
  control,    // to a gateway (body: control::ToGateway)
  // The news that a host's agent gives directly, for procs on other hosts:
  dying,       // the sender has closed its links
  lost,        // the sender has ended (route: Failure)
  doubt,       // the sender's host may be lost within a time, or with 0, is well (route: Duration)
  hosts_lost,  // from a gateway (route: HostLoss)
  heard,       // answers either if there is a replacement: earlier messages were not meant for it
  preempted,   // only as a proc's notice to its own root (route: control::Notice)
  question,    // the same (route: an `Inspect`'s question)
  last = question,
};

/// A status says whether a reply holds a value.
enum class Status : std::uint8_t {
  value,
  raised,   // the body holds an exception
  refused,  // the callee is stopping (route: Failure)
  last = refused,
};

// The flags of a header.
/// This is the sender's first message to this inbox, which may not exist, so the I/O thread must be
/// woken.
inline constexpr std::uint16_t kFirstToInbox = 1;
/// Other receivers see the same memory: copy before writing.
inline constexpr std::uint16_t kSharedBody = 2;
/// If undeliverable, tell the sending actor.
inline constexpr std::uint16_t kReturnable = 4;
/// On a reply: the endpoint printed, so the controller shows that before it goes on.
inline constexpr std::uint16_t kPrinted = 8;
/// Between a proc and its gateway: the route also names the far end.
inline constexpr std::uint16_t kViaGateway = 16;

/// A header is the fixed part of a message.
struct Header {
  Kind kind = Kind::request;
  Status status = Status::value;
  std::uint16_t flags = 0;
  std::uint32_t rank = 0;  // of the actor, in the view that was addressed
  InboxId inbox{};
  CallId call = kNoCall;
  InboxId sender{};
  std::uint64_t mark = 0;  // if not 0, send it back as credit on reading this message

  MONARCH_FIELDS(kind, status, flags, rank, inbox, call, sender, mark)
};

/// A message is what one proc sends to another.
struct Message {
  Header header;
  std::string route;  // small, and read by the runtime
  Buffer body;        // the user's
};

/// The far end of a message that passes a gateway is its receivers on the way out, and its sender
/// on the way in.
using FarEnd = std::variant<ProcId, Members>;
Message via_gateway(FarEnd far_end, Message message);
/// Undoes `via_gateway`. Throws `Error` if the route is malformed.
FarEnd take_far_end(Message& message);

inline constexpr std::uint32_t kRouteBytesMax = 16U << 20U;
/// Longer reports and reasons are cut, so that every route fits.
inline constexpr std::size_t kTextBytesMax = 1U << 20U;

/// Throws if a name of the user's, or a route that holds some, is too long to send.
inline void check_name(std::string_view name) {
  if (name.size() <= kTextBytesMax) return;
  throw Error(Code::invalid_argument, "a name of ", name.size(), " bytes is over the limit of ",
              kTextBytesMax);
}

/// The rank of a value that no endpoint returned.
inline constexpr std::uint32_t kNoRank = UINT32_MAX;

/// A port says where an answer goes: a call, a channel, or with neither, nowhere.
struct Port {
  ProcId proc;
  CallId call = kNoCall;
  std::optional<InboxId> channel;
  std::uint32_t rank = 0;

  MONARCH_FIELDS(proc, call, channel, rank)
};

/// A route is the part of a request that is the same for every use of one endpoint of one view.
struct Route {
  std::string method;
  Extent view;
  std::optional<Port> forward;  // takes the answer in the caller's place

  MONARCH_FIELDS(method, view, forward)
};

/// The first field of a request's `Route`, without the cost of decoding the rest.
std::string_view method_of(const Message& request);

/// An actor of this name prepares its proc. Later ones are constructed after it, and in a
/// replacement, all are.
inline constexpr const char* kPreparerName = "monarch:preparer";

/// This names an actor mesh or a proc mesh, and gives its extent.
struct SpawnInfo {
  std::string name;
  std::string type;  // empty for a proc mesh
  Extent view;

  MONARCH_FIELDS(name, type, view)
};

/// A stop request says why an actor or a proc is to stop, and how long it may take.
struct StopRequest {
  std::string reason;
  Duration timeout{};    // for an actor to read its mail and stop what it owns
  bool quietly = false;  // the job has failed, so nobody needs to hear that its work was cut short

  MONARCH_FIELDS(reason, timeout, quietly)
};

/// This says why a one-way message could not be delivered.
struct Returned {
  Address destination;
  std::string reason;

  MONARCH_FIELDS(destination, reason)
};

}  // namespace monarch
