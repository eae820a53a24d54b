#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "monarch/wire/members.h"

namespace monarch {

/// A cause says in which way an actor or a proc has ended.
enum class Cause : std::uint8_t {
  stopped,        // on purpose: callers get an error, but no owner is told
  error,          // an actor failed in a live proc
  undeliverable,  // the same, because a message of its own came back
  never_started,
  died,
};

/// A failure says why an actor or a proc takes no more messages.
struct Failure {
  Cause cause = Cause::stopped;
  std::string report;
  std::string summary;  // one line, which is alike for ranks that failed alike
  std::string host;
  std::int32_t pid = 0;
  std::int32_t signal = 0;      // 0 unless killed by one
  std::int32_t exit_code = -1;  // -1 unless it exited
  std::string last_output;
  /// The proc gets a replacement. With `Cause::stopped`, it was ended because another rank died.
  bool restarting = false;
  std::uint32_t round = 0;  // of the replacement, where ranks restart together

  MONARCH_FIELDS(cause, report, summary, host, pid, signal, exit_code, last_output, restarting,
                 round)
};

/// A host loss is the end of whole hosts, and of every proc on them. With `failure.restarting`, a
/// spare has taken the host's place.
struct HostLoss {
  HostId job{};
  Ranges hosts;
  Failure failure;
  bool vacant = false;  // the controller has yet to find that spare

  bool covers(HostId host) const { return of_one_job(job, host) && hosts.contains(index_of(host)); }
  Ranges positions_in(const Members& members) const {
    return of_one_job(job, members.host) ? members.on(hosts) : Ranges();
  }
  void list(const Members& members, std::set<ProcId>& found) const {
    const Ranges positions = positions_in(members);
    for (const auto [begin, end] : positions.spans()) {
      for (Index i = begin; i < end; ++i) found.insert(members.at(i).proc);
    }
  }
  MONARCH_FIELDS(job, hosts, failure, vacant)
};

}  // namespace monarch
