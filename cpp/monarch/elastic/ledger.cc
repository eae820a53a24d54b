#include "monarch/elastic/ledger.h"

#include <algorithm>

#include "monarch/base/check.h"

namespace monarch::elastic {

namespace {
constexpr Duration kCopyRetryDelay = std::chrono::milliseconds(250);
}

bool Ledger::Snapshot::is_whole() const {
  return is_captured &&
         std::ranges::none_of(parts, [](const Part& part) { return part.holders.empty(); });
}

void Ledger::drop_if(const auto& is_dropped) {
  std::erase_if(snapshots_, [&](const Snapshot& snapshot) {
    if (!is_dropped(snapshot)) return false;
    orders_.push_back({.action = Action::drop, .snapshot = snapshot.id});
    if (replicated_ == snapshot.id) replicated_ = 0;
    return true;
  });
}

SnapshotId Ledger::open(const std::vector<HostIndex>& hosts) {
  MONARCH_CHECK(snapshots_.size() < 2);
  Snapshot& snapshot = snapshots_.emplace_back(Snapshot{.id = ++last_id_});
  for (const HostIndex host : hosts) snapshot.parts.push_back({.holders = {host}});
  return snapshot.id;
}

void Ledger::abandon() {
  drop_if([](const Snapshot& snapshot) { return !snapshot.is_captured; });
}

void Ledger::drop_all() {
  drop_if([](const Snapshot&) { return true; });
}

void Ledger::lose(HostIndex host) {
  for (Snapshot& snapshot : snapshots_) {
    for (Part& part : snapshot.parts) {
      std::erase(part.holders, host);
      if (part.copying_to == host) part.copying_to.reset();
    }
  }
}

void Ledger::copied(SnapshotId id, std::uint32_t index, HostIndex to, bool succeeded, Instant now) {
  const auto snapshot = std::ranges::find(snapshots_, id, &Snapshot::id);
  if (snapshot == snapshots_.end()) return;
  Part& part = snapshot->parts.at(index);
  if (part.copying_to != to) return;
  part.copying_to.reset();
  if (succeeded) {
    part.holders.push_back(to);
    part.failures = 0;
    return;
  }
  if (part.failures++ == 0) part.first_failure = now;
  part.last_failure = now;
  if (part.failures > 1 && now - part.first_failure >= patience_) {
    part.is_excused = true;
    orders_.push_back({.action = Action::note,
                       .text = "a part of the state could not be copied to a second host, so it "
                               "may not survive the loss of its host"});
  }
}

void Ledger::review(const std::vector<HostIndex>& up, SnapshotId in_use, Instant now) {
  drop_if([&](const Snapshot& snapshot) {
    return snapshot.is_captured && !snapshot.is_whole() && snapshot.id != in_use;
  });
  const auto needs_copy = [&](const Part& part) {
    return part.holders.size() < std::min<std::size_t>(2, up.size()) && !part.is_excused;
  };
  replicated_ = 0;
  for (const Snapshot& snapshot : snapshots_) {
    if (snapshot.is_whole() && std::ranges::none_of(snapshot.parts, needs_copy))
      replicated_ = snapshot.id;
  }
  drop_if([&](const Snapshot& each) { return each.id < replicated_ && each.id != in_use; });

  const auto snapshot = std::ranges::find(snapshots_, newest(), &Snapshot::id);
  if (snapshot == snapshots_.end()) return;
  for (std::uint32_t index = 0; index < snapshot->parts.size(); ++index) {
    const Part& part = snapshot->parts[index];
    const bool is_resting = part.failures > 0 && now - part.last_failure < kCopyRetryDelay;
    if (needs_copy(part) && !part.copying_to && !is_resting) order_copy(*snapshot, index, up);
  }
}

// A part goes to the next host in the ring, so that each holds equally many. After each failure it
// goes one further, since it may be the link that is bad.
void Ledger::order_copy(Snapshot& snapshot, std::uint32_t index, const std::vector<HostIndex>& up) {
  Part& part = snapshot.parts[index];
  const HostIndex from = part.holders.front();
  const auto position = static_cast<std::size_t>(std::ranges::find(up, from) - up.begin());
  MONARCH_CHECK(position < up.size());
  const HostIndex to = up[(position + 1 + part.failures % (up.size() - 1)) % up.size()];
  part.copying_to = to;
  orders_.push_back(
      {.action = Action::copy, .snapshot = snapshot.id, .part = index, .from = from, .to = to});
}

SnapshotId Ledger::newest() const {
  SnapshotId found = 0;
  for (const Snapshot& snapshot : snapshots_) found = snapshot.is_whole() ? snapshot.id : found;
  return found;
}

std::vector<std::vector<HostIndex>> Ledger::holders(SnapshotId id) const {
  const auto snapshot = std::ranges::find(snapshots_, id, &Snapshot::id);
  MONARCH_CHECK(snapshot != snapshots_.end());
  std::vector<std::vector<HostIndex>> found;
  found.reserve(snapshot->parts.size());
  for (const Part& part : snapshot->parts) found.push_back(part.holders);
  return found;
}

}  // namespace monarch::elastic
