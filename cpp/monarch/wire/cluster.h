#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "monarch/wire/control.h"
#include "monarch/wire/message.h"

// What the gateways of a job say to each other.
namespace monarch::cluster {

/// One life of a host. A spare that takes a host's place gets a new incarnation with the same
/// index.
struct HostIncarnation {
  HostIndex host = 0;
  std::uint32_t generation = 0;  // the length of the job's log with the entry that made it

  auto operator<=>(const HostIncarnation&) const = default;
  MONARCH_FIELDS(host, generation)
};

/// Starts both greetings, in every version.
struct Versions {
  std::uint32_t wire = 0;
  std::string language;

  bool operator==(const Versions&) const = default;
  MONARCH_FIELDS(wire, language)
};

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

enum class Admission : std::uint8_t {
  admitted,
  outdated,             // a later attempt has been made
  unknown_incarnation,  // never opened here, or ended
  dialler_dead,         // it has been declared so
};

struct Answer {
  Admission admission = Admission::unknown_incarnation;
  std::uint64_t received = 0;
  std::uint32_t log_size = 0;
  std::string host_name;

  MONARCH_FIELDS(admission, received, log_size, host_name)
};

/// From the host that watches `incarnation`, to the controller's.
struct FailureReport {
  HostIncarnation reporter;
  HostIncarnation incarnation;
  bool joined = false;  // it may have opened the hosts below it
  Failure failure;
  /// With it, this only says that one may follow within that time, or with 0, that none will.
  std::optional<Duration> doubt;

  MONARCH_FIELDS(reporter, incarnation, joined, failure, doubt)
};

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

/// The controller's gateway writes the job's log, and every link passes it on, ahead of all else.
using Entry = std::variant<control::Group, HostsDead, control::Refill>;

struct LogAppend {
  std::uint32_t first = 0;
  std::vector<Entry> entries;

  MONARCH_FIELDS(first, entries)
};

/// An envelope's place among those of its origin, and where it goes.
struct Dependency {
  std::uint64_t number = 0;
  std::uint32_t epoch = 0;  // how much of the log its sender had taken in
  Ranges hosts;

  MONARCH_FIELDS(number, epoch, hosts)
};

struct Stamp {
  std::uint64_t number = 0;
  std::uint32_t epoch = 0;
  std::uint64_t floor = 0;  // all of the origin's envelopes below it have been delivered
  std::vector<Dependency> after;

  MONARCH_FIELDS(number, epoch, floor, after)
};

/// A proc's message, apart from its body.
struct Envelope {
  HostIncarnation origin;
  Stamp stamp;
  ProcId from;
  std::optional<FarEnd> to;  // without one, news for whoever uses the gateway
  Header header;
  std::string route;

  MONARCH_FIELDS(origin, stamp, from, to, header, route)
};

/// Neighbouring ranks that replied alike.
struct Run {
  std::uint32_t rank = 0;
  std::uint32_t count = 1;
  Status status = Status::value;
  std::uint16_t flags = 0;
  std::string body;

  MONARCH_FIELDS(rank, count, status, flags, body)
};

struct CallKey {
  ProcId caller;
  CallId call{};

  auto operator<=>(const CallKey&) const = default;
  MONARCH_FIELDS(caller, call)
};

/// Replies to a cast. They need no order, and a caller ignores those that it already has.
struct ReplyBatch {
  CallKey key;
  std::uint32_t hosts_done = 0;  // that have no more to come
  std::vector<Run> runs;

  MONARCH_FIELDS(key, hosts_done, runs)
};

using Content = std::variant<Envelope, ReplyBatch, FailureReport>;

/// Asks its receiver to get the content that follows to the hosts of `scope`.
struct ForwardRequest {
  std::uint64_t forward_id = 0;  // sent back when that is done
  Ranges scope;
  bool retraces = false;  // answers on the link by which their cast came, which may be merged

  MONARCH_FIELDS(forward_id, scope, retraces)
};

/// The head of one item on a link. With an errand, a `Content` follows it.
struct LinkItemHeader {
  std::vector<std::uint64_t> done;  // tickets
  std::variant<LogAppend, ForwardRequest> item;

  MONARCH_FIELDS(done, item)
};

}  // namespace monarch::cluster
