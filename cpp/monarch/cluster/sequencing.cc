#include "monarch/cluster/sequencing.h"

#include <algorithm>

#include "monarch/base/recent.h"

namespace monarch::cluster {
namespace {

// The stream that all others wait for.
constexpr InboxId kFences{1};

bool is_fence(Kind kind) {
  return kind == Kind::lost || kind == Kind::heard || kind == Kind::stop_proc;
}

}  // namespace

bool Sequencer::waits_for_all(Kind kind) {
  return is_fence(kind) || kind == Kind::closed || kind == Kind::failed || kind == Kind::finished ||
         kind == Kind::returned || kind == Kind::dying;
}

Stamp Sequencer::stamp(const ProcId& from, const Header& header, std::uint32_t epoch,
                       const Ranges& hosts) {
  const Kind kind = header.kind;
  const InboxId inbox = kind == Kind::reply ? header.sender : header.inbox;
  Open open{{{from, is_fence(kind) ? kFences : inbox}}, hosts.first()};
  // Actors are constructed in the order of their spawns.
  if (kind == Kind::spawn) open.streams.emplace_back(from, kRootInbox);

  Stamp stamp{++last_number_, epoch};
  stamp.floor = open_.empty() ? stamp.number : open_.begin()->first;
  const auto wait_for = [&](const StreamId& id) {
    if (const Stream* stream = find(streams_, id)) collect(*stream, hosts, stamp.after);
  };
  if (waits_for_all(kind)) {
    for (auto at = streams_.lower_bound({from, kRootInbox});
         at != streams_.end() && at->first.first == from; ++at) {
      collect(at->second, hosts, stamp.after);
    }
  } else {
    wait_for({from, kFences});
    std::ranges::for_each(open.streams, wait_for);
  }
  for (const StreamId& id : open.streams) append(streams_[id], {stamp.number, epoch, hosts});
  open_.emplace_hint(open_.end(), stamp.number, std::move(open));
  return stamp;
}

void Sequencer::collect(const Stream& stream, const Ranges& hosts, std::vector<Dependency>& after) {
  for (const auto [begin, end] : hosts.spans()) {
    for (auto at = stream.to_one.lower_bound(begin); at != stream.to_one.end() && at->first < end;
         ++at) {
      after.push_back(at->second);
    }
  }
  for (const Dependency& dependency : stream.to_several) {
    Ranges common = dependency.hosts.within(hosts);
    if (!common.empty()) after.push_back({dependency.number, dependency.epoch, std::move(common)});
  }
}

void Sequencer::append(Stream& stream, const Dependency& dependency) {
  if (dependency.hosts.count() == 1) {
    stream.to_one[dependency.hosts.first()] = dependency;
    return;
  }
  for (const auto [begin, end] : dependency.hosts.spans()) {
    stream.to_one.erase(stream.to_one.lower_bound(begin), stream.to_one.lower_bound(end));
  }
  std::erase_if(stream.to_several, [&](const Dependency& earlier) {
    return earlier.hosts.without(dependency.hosts).empty();
  });
  stream.to_several.push_back(dependency);
}

void Sequencer::delivered(std::uint64_t number) {
  const Open open = std::move(open_.extract(number).mapped());
  for (const StreamId& id : open.streams) {
    Stream* stream = find(streams_, id);
    if (stream == nullptr) continue;
    const Dependency* single = find(stream->to_one, open.first_host);
    if (single != nullptr && single->number == number) stream->to_one.erase(open.first_host);
    std::erase_if(stream->to_several,
                  [&](const Dependency& dependency) { return dependency.number == number; });
    if (stream->to_one.empty() && stream->to_several.empty()) streams_.erase(id);
  }
}

void ReorderBuffer::add(Router::RoutedContent routed, HostIndex self, std::uint32_t first_epoch,
                        const Deliver& deliver) {
  Origin& origin = origins_[std::get<Envelope>(*routed.content).origin];
  std::vector<Router::RoutedContent> candidates{std::move(routed)};
  while (!candidates.empty()) {
    Router::RoutedContent next = std::move(candidates.back());
    candidates.pop_back();
    const auto& envelope = std::get<Envelope>(*next.content);
    const Stamp& stamp = envelope.stamp;
    origin.floor = std::max(origin.floor, stamp.floor);
    origin.delivered.erase(origin.delivered.begin(), origin.delivered.lower_bound(origin.floor));
    if (stamp.epoch < first_epoch || origin.has(stamp.number)) continue;
    const auto missing = std::ranges::find_if(stamp.after, [&](const Dependency& dependency) {
      return dependency.epoch >= first_epoch && dependency.hosts.contains(self) &&
             !origin.has(dependency.number);
    });
    if (missing != stamp.after.end()) {
      origin.held.emplace(missing->number, std::move(next));
      continue;
    }
    origin.delivered.insert(stamp.number);
    deliver(envelope, next.body);
    while (auto freed = origin.held.extract(stamp.number)) {
      candidates.push_back(std::move(freed.mapped()));
    }
  }
}

void ReorderBuffer::forget(const Ranges& hosts) {
  std::erase_if(origins_, [&](const auto& entry) { return hosts.contains(entry.first.host); });
}

bool ReorderBuffer::holds_any() const {
  return std::ranges::any_of(origins_,
                             [](const auto& entry) { return !entry.second.held.empty(); });
}

}  // namespace monarch::cluster
