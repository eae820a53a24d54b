#include "monarch/cluster/membership_log.h"

#include <algorithm>

#include "monarch/base/recent.h"

namespace monarch::cluster {
namespace {

using Span = Ranges::Span;

Span span_of(const control::Group& group) { return {group.first, group.first + group.count}; }

std::vector<Span> cut(Span whole) {
  const std::uint64_t size = whole.end - whole.begin;
  const std::uint64_t count = std::min<std::uint64_t>(size, Roster::kFanout);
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
    const auto parts = cut(rest);
    path.push_back(*std::ranges::upper_bound(parts, host, {}, &Span::end));
  }
  return path;
}

}  // namespace

void Roster::append(Entry entry) {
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
  } else if (const auto* verdict = std::get_if<Verdict>(&entry);
             verdict != nullptr && (verdict->hosts.empty() || verdict->hosts.contains(0) ||
                                    (verdict->spare != 0 && known(verdict->spare) == nullptr))) {
    throw Error(Code::protocol, "a verdict is invalid");
  }
  std::visit([&](const auto& stored) { add(stored); }, log_.emplace_back(std::move(entry)));
}

void Roster::add(const control::Group& group) { groups_[group.first] = {&group, size()}; }

void Roster::add(const Verdict& verdict) {
  const HostIndex host = verdict.hosts.first();
  if (verdict.joined && relays(host)) fell_at_[host] = size();
  if (verdict.spare == 0) return dead_.add(verdict.hosts);
  moved_[host] = {size(), verdict.vacates() ? "" : address(verdict.spare)};
  used_spares_.add(Ranges::only(verdict.spare));
}

void Roster::add(const control::Refill& refill) {
  if (is_vacant(refill.host)) moved_.at(refill.host).address = refill.address;
}

bool Roster::is_vacant(HostIndex host) const {
  const Move* move = find(moved_, host);
  return move != nullptr && move->address.empty() && group(host) != nullptr &&
         group(host)->refillable && !dead_.contains(host);
}

std::optional<Verdict> Roster::judge(const Accusation& accusation, const Ranges& kept) const {
  const HostIndex host = accusation.seat.host;
  if (host == 0 || seat(host) != accusation.seat || has_ended(accusation.accuser)) return {};
  Verdict verdict{Ranges::only(host), accusation.failure, accusation.joined};
  if (verdict.failure.cause != Cause::died || is_spare(host)) return verdict;
  const Ranges free = spares_of(*group(host)).without(used_spares_).without(dead_);
  if (!free.empty() || (group(host)->refillable && kept.contains(host))) {
    verdict.spare = free.empty() ? host : free.first();
    verdict.failure.restarting = true;
  } else if (group(host)->spares != 0) {
    verdict.failure.report += ". No spare is left";
  }
  return verdict;
}

Ranges Roster::spares_of(const control::Group& group) {
  return {span_of(group).end - group.spares, span_of(group).end};
}

const Roster::Known* Roster::known(HostIndex host) const {
  const auto after = groups_.upper_bound(host);
  if (after == groups_.begin()) return nullptr;
  const Known& found = std::prev(after)->second;
  return host < span_of(*found.group).end ? &found : nullptr;
}

const control::Group* Roster::group(HostIndex host) const {
  const Known* found = known(host);
  return found == nullptr ? nullptr : found->group;
}

std::optional<Seat> Roster::seat(HostIndex host) const {
  if (host == 0) return Seat{};
  const Known* found = known(host);
  if (found == nullptr || dead_.contains(host)) return {};
  const Move* move = find(moved_, host);
  return Seat{host, move != nullptr ? move->born : found->born};
}

bool Roster::has_ended(const Seat& seat) const {
  const Move* move = find(moved_, seat.host);
  return dead_.contains(seat.host) || (move != nullptr && move->born > seat.born);
}

bool Roster::is_untouched(const Seat& seat) const {
  return std::ranges::none_of(ancestors(seat.host), [&](HostIndex above) {
    const std::uint32_t* when = find(fell_at_, above);
    return when != nullptr && *when > seat.born;
  });
}

std::string Roster::address(HostIndex host) const {
  if (const Move* move = find(moved_, host)) return move->address;
  std::string_view rest = group(host)->addresses;
  for (HostIndex i = group(host)->first; i < host; ++i) rest.remove_prefix(rest.find('\n') + 1);
  return std::string(rest.substr(0, rest.find('\n')));
}

std::vector<Roster::Branch> Roster::branches(HostIndex host) const {
  std::vector<Branch> found;
  const auto add_parts = [&](Span whole) {
    for (const auto [begin, end] : cut(whole)) found.push_back({begin, {begin, end}});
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

std::vector<HostIndex> Roster::ancestors(HostIndex host) const {
  std::vector<HostIndex> above;
  for (const control::Group* own = nullptr; (own = group(host)) != nullptr;) {
    const auto path = path_to(*own, host);
    for (std::size_t i = path.size() - 1; i-- > 0;) above.push_back(path[i].begin);
    above.push_back(host = own->via);
  }
  return above;
}

std::vector<Roster::Branch> Roster::tops(const Ranges& hosts) const {
  std::vector<Branch> found;
  for (const auto& [first, other] : groups_) {
    for (const auto [begin, end] : cut(span_of(*other.group))) {
      if (!hosts.within({begin, end}).empty()) found.push_back({begin, {begin, end}});
    }
  }
  return found;
}

}  // namespace monarch::cluster
