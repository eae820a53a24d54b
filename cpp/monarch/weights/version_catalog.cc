#include "monarch/weights/version_catalog.h"

#include <algorithm>
#include <utility>

#include "monarch/base/error.h"
#include "monarch/base/recent.h"

namespace monarch::weights {

std::vector<VersionCatalog::Version> VersionCatalog::needed() const {
  std::vector<Version> versions;
  versions.reserve(entries_.size());
  for (const auto& [version, entry] : entries_) versions.push_back(version);
  return versions;
}

bool VersionCatalog::commit(Version version, std::vector<CacheId> origins) {
  if (version < newest_ || version == 0) {
    throw Error(Code::invalid_argument, "version ", version, " cannot follow version ", newest_);
  }
  Entry& own = entries_[version];
  const bool is_whole = std::ranges::find_first_of(own.origins, lost_) == own.origins.end();
  if (std::exchange(newest_, version) == version && is_whole) return false;
  own.origins = std::move(origins);
  own.trees.clear();
  retire();
  return true;
}

VersionCatalog::Entry& VersionCatalog::entry(Version version) {
  if (Entry* found = find(entries_, version)) return *found;
  throw Error(Code::invalid_argument, "version ", version, " is no longer kept");
}

void VersionCatalog::pin(Version version, CacheId holder) { entry(version).pins.push_back(holder); }

void VersionCatalog::unpin(Version version, CacheId holder) {
  Entry* found = find(entries_, version);
  if (found == nullptr) return;
  const auto one = std::ranges::find(found->pins, holder);
  if (one != found->pins.end()) found->pins.erase(one);
  retire();
}

void VersionCatalog::lose(CacheId cache) {
  lost_.push_back(cache);
  for (auto& [version, entry] : entries_) std::erase(entry.pins, cache);
  retire();
}

void VersionCatalog::retire() {
  std::erase_if(entries_, [&](const auto& each) {
    return each.first != newest_ && each.second.pins.empty();
  });
}

std::optional<VersionCatalog::CacheId> VersionCatalog::source(Version version, std::size_t shard,
                                                              const std::string& part,
                                                              CacheId asker,
                                                              const std::vector<CacheId>& failed) {
  Entry& own = entry(version);
  const auto [place, is_new] = own.trees.try_emplace({shard, part});
  std::vector<Holder>& tree = place->second;
  if (is_new) tree.push_back({own.origins.at(shard)});
  Holder* chosen = nullptr;
  for (Holder& holder : tree) {
    if (holder.cache == asker) break;
    if (std::ranges::count(failed, holder.cache) + std::ranges::count(lost_, holder.cache) != 0)
      continue;
    if (chosen == nullptr || holder.children < kFanout) chosen = &holder;
    // After a failure it goes to the top, since those in between may be waiting for the same one.
    if (holder.children < kFanout || !failed.empty()) break;
  }
  if (chosen == nullptr) return {};
  ++chosen->children;
  const CacheId source = chosen->cache;
  if (std::ranges::count(tree, asker, &Holder::cache) == 0) tree.push_back({asker});
  return source;
}

}  // namespace monarch::weights
