#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace monarch::rdma {

/// The versions of a store of weights: which are needed, and who gets each part from whom.
/// It has no clock or I/O.
///
/// A version has a shard for each rank of its publisher, which lies in the depot of that rank's
/// host. Depots that want the same part of a shard form a tree below that one.
class Catalogue {
 public:
  using Version = std::uint64_t;
  using Depot = std::uint64_t;
  /// So many depots fetch a part from one.
  static constexpr std::size_t kFanout = 2;

  /// 0 before the first.
  Version newest() const { return newest_; }
  /// The newest, and those that are pinned.
  std::vector<Version> needed() const;

  /// `origins` has the depot of each shard. The newest's number again is ignored, and gives false,
  /// unless a depot of that was lost. Throws `Error` if it is lower.
  bool commit(Version version, std::vector<Depot> origins);
  /// Keeps a needed version so until `unpin`, or until `holder` is lost.
  void pin(Version version, Depot holder);
  void unpin(Version version, Depot holder);
  void lose(Depot depot);

  /// From whom `asker` fetches a part of a pinned version. Later askers may be sent to it.
  /// Empty if none is left but those that have `failed` it.
  std::optional<Depot> source(Version version, std::size_t shard, const std::string& part,
                              Depot asker, const std::vector<Depot>& failed);

 private:
  struct Holder {
    Depot depot = 0;
    std::size_t children = 0;
  };
  struct Entry {
    std::vector<Depot> origins;
    std::vector<Depot> pins;
    /// The origin, and then in the order of asking. Each fetches from an earlier one, so no two
    /// wait for each other.
    std::map<std::pair<std::size_t, std::string>, std::vector<Holder>> trees;
  };

  Entry& entry(Version version);
  void retire();

  Version newest_ = 0;
  std::map<Version, Entry> entries_;
  std::vector<Depot> lost_;
};

}  // namespace monarch::rdma
