#include "monarch/cluster/membership_log.h"

#include <algorithm>

#include "monarch/base/recent.h"

namespace monarch::cluster {
namespace {

using Span = Ranges::Span;

Span span_of(const control::Group& group) { return {group.first, group.first + group.count}; }

std::vector<Span> split_evenly(Span whole) {
  const std::uint64_t size = whole.end - whole.begin;
  const std::uint64_t count = std::min<std::uint64_t>(size, MembershipLog::kFanout);
  const auto edge = [&](std::uint64_t i) { return HostIndex(whole.begin + (size * i / count)); };
  std::vector<Span> parts;
  parts.reserve(count);
  for (std::uint64_t i = 0; i < count; ++i) parts.push_back({edge(i), edge(i + 1)});
  return parts;
}

// The subtrees that hold `host`, from the widest down to its own.
std::vector<Span> path_to(const control::Group& group, HostIndex host) {
  std::vector<Span> path;
  for (Span rest = span_of(group); rest.begin <= host;
       rest = {path.back().begin + 1, path.back().end}) {
    const auto parts = split_evenly(rest);
    path.push_back(*std::ranges::upper_bound(parts, host, {}, &Span::end));
  }
  return path;
}

}  // namespace

void MembershipLog::append(Entry entry) {
  if (const auto* added = std::get_if<control::Group>(&entry)) {
    const auto next = groups_.lower_bound(added->first);
    if (added->first == 0 || added->first >= kHostsMax || added->count == 0 ||
        added->count > kHostsMax - added->first || added->spares >= added->count ||
        known(added->first) != nullptr ||
        (next != groups_.end() && next->first < added->first + added->count) ||
        (added->via != 0 && known(added->via) == nullptr) || !is_sane(added->liveness_timeout) ||
        !is_sane(added->attach_timeout)) {
      throw Error(Code::protocol, "a group of hosts is invalid");
    }
  } else if (const auto* death = std::get_if<HostsDead>(&entry);
             death != nullptr && (death->hosts.empty() || death->hosts.contains(0) ||
                                  (death->spare != 0 && known(death->spare) == nullptr))) {
    throw Error(Code::protocol, "a verdict is invalid");
  }
  std::visit([&](const auto& stored) { add(stored); }, log_.emplace_back(std::move(entry)));
}

void MembershipLog::add(const control::Group& group) { groups_[group.first] = {&group, size()}; }

void MembershipLog::add(const HostsDead& death) {
  const HostIndex host = death.hosts.first();
  if (death.joined && is_forwarder(host)) fell_at_[host] = size();
  if (death.spare == 0) return dead_.add(death.hosts);
  replacements_[host] = {size(), death.vacates() ? "" : address(death.spare)};
  used_spares_.add(Ranges::only(death.spare));
}

void MembershipLog::add(const control::Refill& refill) {
  if (is_vacant(refill.host)) replacements_.at(refill.host).address = refill.address;
}

bool MembershipLog::is_vacant(HostIndex host) const {
  const Replacement* replacement = find(replacements_, host);
  return replacement != nullptr && replacement->address.empty() && group(host) != nullptr &&
         group(host)->refillable && !dead_.contains(host);
}

std::optional<HostsDead> MembershipLog::decide(const FailureReport& failure_report,
                                               const Ranges& kept) const {
  const HostIndex host = failure_report.incarnation.host;
  if (host == 0 || incarnation(host) != failure_report.incarnation ||
      has_ended(failure_report.reporter))
    return {};
  HostsDead death{Ranges::only(host), failure_report.failure, failure_report.joined};
  if (death.failure.cause != Cause::died || is_spare(host)) return death;
  const Ranges free = spares_of(*group(host)).without(used_spares_).without(dead_);
  if (!free.empty() || (group(host)->refillable && kept.contains(host))) {
    death.spare = free.empty() ? host : free.first();
    death.failure.restarting = true;
  } else if (group(host)->spares != 0) {
    death.failure.report += ". No spare is left";
  }
  return death;
}

Ranges MembershipLog::spares_of(const control::Group& group) {
  return {span_of(group).end - group.spares, span_of(group).end};
}

const MembershipLog::Known* MembershipLog::known(HostIndex host) const {
  const auto after = groups_.upper_bound(host);
  if (after == groups_.begin()) return nullptr;
  const Known& found = std::prev(after)->second;
  return host < span_of(*found.group).end ? &found : nullptr;
}

const control::Group* MembershipLog::group(HostIndex host) const {
  const Known* found = known(host);
  return found == nullptr ? nullptr : found->group;
}

std::optional<HostIncarnation> MembershipLog::incarnation(HostIndex host) const {
  if (host == 0) return HostIncarnation{};
  const Known* found = known(host);
  if (found == nullptr || dead_.contains(host)) return {};
  const Replacement* replacement = find(replacements_, host);
  return HostIncarnation{host,
                         replacement != nullptr ? replacement->generation : found->generation};
}

bool MembershipLog::has_ended(const HostIncarnation& incarnation) const {
  const Replacement* replacement = find(replacements_, incarnation.host);
  return dead_.contains(incarnation.host) ||
         (replacement != nullptr && replacement->generation > incarnation.generation);
}

bool MembershipLog::is_untouched(const HostIncarnation& incarnation) const {
  return std::ranges::none_of(ancestors(incarnation.host), [&](HostIndex above) {
    const std::uint32_t* when = find(fell_at_, above);
    return when != nullptr && *when > incarnation.generation;
  });
}

std::string MembershipLog::address(HostIndex host) const {
  if (const Replacement* replacement = find(replacements_, host)) return replacement->address;
  std::string_view rest = group(host)->addresses;
  for (HostIndex i = group(host)->first; i < host; ++i) rest.remove_prefix(rest.find('\n') + 1);
  return std::string(rest.substr(0, rest.find('\n')));
}

std::vector<MembershipLog::Branch> MembershipLog::branches(HostIndex host) const {
  std::vector<Branch> found;
  const auto add_parts = [&](Span whole) {
    for (const auto [begin, end] : split_evenly(whole)) found.push_back({begin, {begin, end}});
  };
  if (const control::Group* own = group(host))
    add_parts({host + 1, path_to(*own, host).back().end});
  for (const auto& [first, other] : groups_) {
    if (other.group->via == host) add_parts(span_of(*other.group));
  }
  for (const auto& [first, other] : groups_) {
    for (Branch& branch : found) {
      if (other.group->via != 0 && branch.subtree.contains(other.group->via)) {
        branch.subtree.add(first, span_of(*other.group).end);
      }
    }
  }
  return found;
}

std::vector<HostIndex> MembershipLog::ancestors(HostIndex host) const {
  std::vector<HostIndex> above;
  for (const control::Group* own = nullptr; (own = group(host)) != nullptr;) {
    const auto path = path_to(*own, host);
    for (std::size_t i = path.size() - 1; i-- > 0;) above.push_back(path[i].begin);
    above.push_back(host = own->via);
  }
  return above;
}

std::vector<MembershipLog::Branch> MembershipLog::tops(const Ranges& hosts) const {
  std::vector<Branch> found;
  for (const auto& [first, other] : groups_) {
    for (const auto [begin, end] : split_evenly(span_of(*other.group))) {
      if (!hosts.within({begin, end}).empty()) found.push_back({begin, {begin, end}});
    }
  }
  return found;
}

}  // namespace monarch::cluster
