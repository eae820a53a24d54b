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

bool Stamper::waits_for_all(Kind kind) {
  return is_fence(kind) || kind == Kind::closed || kind == Kind::failed || kind == Kind::finished ||
         kind == Kind::returned || kind == Kind::dying;
}

Stamp Stamper::stamp(const ProcId& from, const Header& header, std::uint32_t epoch,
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

void Stamper::collect(const Stream& stream, const Ranges& hosts, std::vector<Turn>& after) {
  for (const auto [begin, end] : hosts.spans()) {
    for (auto at = stream.to_one.lower_bound(begin); at != stream.to_one.end() && at->first < end;
         ++at) {
      after.push_back(at->second);
    }
  }
  for (const Turn& turn : stream.to_several) {
    Ranges common = turn.hosts.within(hosts);
    if (!common.empty()) after.push_back({turn.number, turn.epoch, std::move(common)});
  }
}

void Stamper::append(Stream& stream, const Turn& turn) {
  if (turn.hosts.count() == 1) {
    stream.to_one[turn.hosts.first()] = turn;
    return;
  }
  for (const auto [begin, end] : turn.hosts.spans()) {
    stream.to_one.erase(stream.to_one.lower_bound(begin), stream.to_one.lower_bound(end));
  }
  std::erase_if(stream.to_several,
                [&](const Turn& earlier) { return earlier.hosts.without(turn.hosts).empty(); });
  stream.to_several.push_back(turn);
}

void Stamper::delivered(std::uint64_t number) {
  const Open open = std::move(open_.extract(number).mapped());
  for (const StreamId& id : open.streams) {
    Stream* stream = find(streams_, id);
    if (stream == nullptr) continue;
    const Turn* single = find(stream->to_one, open.first_host);
    if (single != nullptr && single->number == number) stream->to_one.erase(open.first_host);
    std::erase_if(stream->to_several, [&](const Turn& turn) { return turn.number == number; });
    if (stream->to_one.empty() && stream->to_several.empty()) streams_.erase(id);
  }
}

void Sorter::add(Router::Parcel parcel, HostIndex self, std::uint32_t first_epoch,
                 const Deliver& deliver) {
  Origin& origin = origins_[std::get<Letter>(*parcel.content).origin];
  std::vector<Router::Parcel> candidates{std::move(parcel)};
  while (!candidates.empty()) {
    Router::Parcel next = std::move(candidates.back());
    candidates.pop_back();
    const auto& letter = std::get<Letter>(*next.content);
    const Stamp& stamp = letter.stamp;
    origin.floor = std::max(origin.floor, stamp.floor);
    origin.delivered.erase(origin.delivered.begin(), origin.delivered.lower_bound(origin.floor));
    if (stamp.epoch < first_epoch || origin.has(stamp.number)) continue;
    const auto missing = std::ranges::find_if(stamp.after, [&](const Turn& turn) {
      return turn.epoch >= first_epoch && turn.hosts.contains(self) && !origin.has(turn.number);
    });
    if (missing != stamp.after.end()) {
      origin.held.emplace(missing->number, std::move(next));
      continue;
    }
    origin.delivered.insert(stamp.number);
    deliver(letter, next.body);
    while (auto freed = origin.held.extract(stamp.number)) {
      candidates.push_back(std::move(freed.mapped()));
    }
  }
}

void Sorter::forget(const Ranges& hosts) {
  std::erase_if(origins_, [&](const auto& entry) { return hosts.contains(entry.first.host); });
}

bool Sorter::holds_any() const {
  return std::ranges::any_of(origins_,
                             [](const auto& entry) { return !entry.second.held.empty(); });
}

}  // namespace monarch::cluster
