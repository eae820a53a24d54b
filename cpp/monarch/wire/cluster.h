#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "monarch/wire/control.h"
#include "monarch/wire/message.h"

// These are the messages between the gateways of a job.
namespace monarch::cluster {

/// An incarnation is one life of a host. A spare that replaces a host has the same index, and a
/// later generation.
struct HostIncarnation {
  HostIndex host = 0;
  std::uint32_t generation = 0;  // the length of the job's log with the entry that made it

  auto operator<=>(const HostIncarnation&) const = default;
  MONARCH_FIELDS(host, generation)
};

/// The versions start a greeting and its answer, and keep this format in every version.
struct Versions {
  std::uint32_t wire = 0;
  std::string language;

  bool operator==(const Versions&) const = default;
  MONARCH_FIELDS(wire, language)
};

/// A greeting is the first message on a connection, from the gateway that has dialled.
struct Greeting {
  HostId job{};
  HostIncarnation from;
  HostIncarnation to;
  bool may_open = false;  // a worker that does not know `to` becomes it
  Duration liveness_timeout{};
  std::uint64_t attempt = 0;   // so that a dial that was given up cannot displace a later one
  std::uint64_t received = 0;  // frames, over the link's earlier connections
  std::uint32_t log_size = 0;

  MONARCH_FIELDS(job, from, to, may_open, liveness_timeout, attempt, received, log_size)
};

/// An admission says whether a greeting was accepted, or why not.
enum class Admission : std::uint8_t {
  admitted,
  outdated,             // a later attempt has been made
  unknown_incarnation,  // never opened here, or ended
  dialler_dead,         // it has been declared so
};

/// An answer is the reply to a `Greeting`.
struct Answer {
  Admission admission = Admission::unknown_incarnation;
  std::uint64_t received = 0;
  std::uint32_t log_size = 0;
  std::string host_name;

  MONARCH_FIELDS(admission, received, log_size, host_name)
};

/// A failure report tells the controller's gateway that a host seems dead. It comes from the host
/// that watches `incarnation`.
struct FailureReport {
  HostIncarnation reporter;
  HostIncarnation incarnation;
  bool joined = false;  // it may have opened the hosts below it
  Failure failure;
  /// If this is set, the report is only a warning that a real one may follow within that time. A
  /// time of 0 withdraws the warning.
  std::optional<Duration> doubt;

  MONARCH_FIELDS(reporter, incarnation, joined, failure, doubt)
};

/// This entry of the membership log declares hosts dead. Only the controller's gateway makes one.
struct HostsDead {
  Ranges hosts;
  Failure failure;
  bool joined = false;
  /// If not 0, the worker of that host also takes this one's place. With the host's own index, the
  /// place is vacant until a `Refill`.
  HostIndex spare = 0;

  bool vacates() const { return spare != 0 && hosts.contains(spare); }
  MONARCH_FIELDS(hosts, failure, joined, spare)
};

/// The controller's gateway writes the job's membership log, and every link passes it on, ahead of
/// all else.
using Entry = std::variant<control::Group, HostsDead, control::Refill>;

/// A log append carries entries of the membership log, starting at position `first`.
struct LogAppend {
  std::uint32_t first = 0;
  std::vector<Entry> entries;

  MONARCH_FIELDS(first, entries)
};

/// A dependency names an earlier envelope of the same origin, and the hosts that it goes to.
struct Dependency {
  std::uint64_t number = 0;
  std::uint32_t epoch = 0;  // how much of the log its sender had taken in
  Ranges hosts;

  MONARCH_FIELDS(number, epoch, hosts)
};

/// A stamp is an envelope's sequence number, with the envelopes that must be delivered before it.
struct Stamp {
  std::uint64_t number = 0;
  std::uint32_t epoch = 0;
  std::uint64_t floor = 0;  // all of the origin's envelopes below it have been delivered
  std::vector<Dependency> after;

  MONARCH_FIELDS(number, epoch, floor, after)
};

/// An envelope is a proc's message on its way between hosts, apart from its body.
struct Envelope {
  HostIncarnation origin;
  Stamp stamp;
  ProcId from;
  std::optional<FarEnd> to;  // without one, it is for every proc that uses the gateway
  Header header;
  std::string route;

  MONARCH_FIELDS(origin, stamp, from, to, header, route)
};

/// A run is the one reply of neighbouring ranks that replied alike.
struct Run {
  std::uint32_t rank = 0;
  std::uint32_t count = 1;
  Status status = Status::value;
  std::uint16_t flags = 0;
  std::string body;

  MONARCH_FIELDS(rank, count, status, flags, body)
};

/// A call key identifies a call in the whole job.
struct CallKey {
  ProcId caller;
  CallId call{};

  auto operator<=>(const CallKey&) const = default;
  MONARCH_FIELDS(caller, call)
};

/// A reply batch carries replies to a cast. They need no order, and a caller ignores those that it
/// already has.
struct ReplyBatch {
  CallKey key;
  std::uint32_t hosts_done = 0;  // that have no more to come
  std::vector<Run> runs;

  MONARCH_FIELDS(key, hosts_done, runs)
};

using Content = std::variant<Envelope, ReplyBatch, FailureReport>;

/// A forward request asks its receiver to get the content that follows to the hosts of `scope`.
struct ForwardRequest {
  std::uint64_t forward_id = 0;  // sent back when that is done
  Ranges scope;
  bool retraces = false;  // replies that retrace their cast, and may be merged

  MONARCH_FIELDS(forward_id, scope, retraces)
};

/// This starts each item on a link. After a `ForwardRequest`, a `Content` follows it.
struct LinkItemHeader {
  std::vector<std::uint64_t> done;  // the ids of forward requests that are done
  std::variant<LogAppend, ForwardRequest> item;

  MONARCH_FIELDS(done, item)
};

}  // namespace monarch::cluster
