#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "monarch/wire/cluster.h"

namespace monarch::cluster {

/// This is one host's copy of the job's log of attaches and deaths, and what follows from it: who
/// is alive, where, and the tree.
///
/// A group's hosts are cut into `kFanout` runs. The first host of each is the parent of the rest,
/// which are cut in the same way. That never changes: when a host dies, the nearest living host
/// above it adopts those below.
class MembershipLog {
 public:
  static constexpr HostIndex kFanout = 8;

  struct Branch {
    HostIndex host = 0;
    Ranges subtree;  // with that host
  };

  /// Throws `Error` if the entry makes no sense.
  void append(Entry entry);
  const std::deque<Entry>& log() const { return log_; }
  std::uint32_t size() const { return static_cast<std::uint32_t>(log_.size()); }
  /// Decides in the controller's gateway what a report leads to. Returns nothing if it comes too
  /// late or from a dead host. Hosts that are `kept` become vacant when no spare is left.
  std::optional<HostsDead> decide(const FailureReport& failure_report, const Ranges& kept) const;

  /// Nothing for a host that is dead, or not in the log yet.
  std::optional<HostIncarnation> incarnation(HostIndex host) const;
  bool has_ended(const HostIncarnation& incarnation) const;
  const Ranges& dead() const { return dead_; }
  /// It has an incarnation, whose messages wait, but no address yet.
  bool is_vacant(HostIndex host) const;
  /// Alive, and not a spare in another's place, which has no hosts below it.
  bool is_forwarder(HostIndex host) const {
    return incarnation(host) && !replacements_.contains(host);
  }
  /// Whether only the host that now watches `incarnation` can have dialled it. If not, a worker
  /// that does not know it may have lost its procs.
  bool is_untouched(const HostIncarnation& incarnation) const;
  bool is_spare(HostIndex host) const { return spares_of(*group(host)).contains(host); }
  /// Returns the address of the worker that the host has now.
  std::string address(HostIndex host) const;
  const control::Group* group(HostIndex host) const;

  /// Both count dead hosts too.
  std::vector<Branch> branches(HostIndex host) const;
  /// The nearest first. It ends with 0.
  std::vector<HostIndex> ancestors(HostIndex host) const;
  /// The top branches of the groups that have any of these hosts.
  std::vector<Branch> tops(const Ranges& hosts) const;

 private:
  struct Known {
    const control::Group* group = nullptr;
    std::uint32_t generation = 0;
  };
  struct Replacement {
    std::uint32_t generation = 0;
    std::string address;  // empty while it is vacant
  };

  static Ranges spares_of(const control::Group& group);
  const Known* known(HostIndex host) const;
  void add(const control::Group& group);
  void add(const HostsDead& death);
  void add(const control::Refill& refill);

  std::deque<Entry> log_;
  std::map<HostIndex, Known> groups_;  // by the first host
  Ranges dead_;
  Ranges used_spares_;
  std::map<HostIndex, Replacement> replacements_;
  std::map<HostIndex, std::uint32_t> fell_at_;  // of forwarders that had joined
};

}  // namespace monarch::cluster
