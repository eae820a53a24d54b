#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace monarch::weights {

/// The catalog decides which versions of a store of weights are kept, and who fetches each part
/// from whom. It has no clock or I/O.
///
/// A version has a shard for each rank of its publisher, which lies in the host cache of that
/// rank's host. Host caches that want the same part of a shard form a tree below that one.
class VersionCatalog {
 public:
  using Version = std::uint64_t;
  using CacheId = std::uint64_t;
  /// So many host caches fetch a part from one.
  static constexpr std::size_t kFanout = 2;

  /// Returns 0 before the first version.
  Version newest() const { return newest_; }
  /// Returns the newest version, and those that are pinned.
  std::vector<Version> needed() const;

  /// `origins` has the host cache of each shard. The newest's number again is ignored, and gives
  /// false, unless a host cache of that was lost. Throws `Error` if it is lower.
  bool commit(Version version, std::vector<CacheId> origins);
  /// Keeps a version that is still needed until `unpin`, or until `holder` is lost.
  void pin(Version version, CacheId holder);
  void unpin(Version version, CacheId holder);
  void lose(CacheId cache);

  /// Returns the host cache from which `asker` fetches a part of a pinned version. Later askers may
  /// be sent to it. Empty if none is left but those that have `failed` it.
  std::optional<CacheId> source(Version version, std::size_t shard, const std::string& part,
                                CacheId asker, const std::vector<CacheId>& failed);

 private:
  struct Holder {
    CacheId cache = 0;
    std::size_t children = 0;
  };
  struct Entry {
    std::vector<CacheId> origins;
    std::vector<CacheId> pins;
    /// The origin, and then in the order of asking. Each fetches from an earlier one, so no two
    /// wait for each other.
    std::map<std::pair<std::size_t, std::string>, std::vector<Holder>> trees;
  };

  Entry& entry(Version version);
  void retire();

  Version newest_ = 0;
  std::map<Version, Entry> entries_;
  std::vector<CacheId> lost_;
};

}  // namespace monarch::weights
