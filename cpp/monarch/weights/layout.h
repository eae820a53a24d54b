#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "monarch/sharding/piece.h"

// Where the tensors of a version of weights lie, and which bytes a reader needs. Each rank of the
// publisher writes one *shard*: a run of memory that holds its local tensors, each densely.
namespace monarch::weights {

/// Hosts fetch a shard in whole blocks. This returns their size, which is a power of two.
std::uint64_t block_bytes(std::uint64_t shard_bytes);

/// A stored tensor is one rank's part of one entry of a state dict.
struct StoredTensor {
  std::string name;
  std::string dtype;  // torch's name for it
  std::uint32_t element_bytes = 1;
  Indices shape;  // of the whole tensor
  Indices local_shape;
  std::vector<sharding::Piece> pieces;  // none if this rank stores nothing of it
  bool is_pickle = false;               // of a value that is no tensor, such as extra state
  std::uint64_t start = 0;              // its first byte in the shard
  MONARCH_FIELDS(name, dtype, element_bytes, shape, local_shape, pieces, is_pickle, start)
};

/// A shard layout lists the tensors of one shard. It never changes, and copies are cheap.
class ShardLayout {
 public:
  /// Gives each tensor its `start`. Those with equal `tie_ids` are tied, and are stored once.
  static ShardLayout arrange(std::vector<StoredTensor> tensors,
                             const std::vector<std::uint64_t>& tie_ids);
  /// Reads what `to_bytes` wrote. Throws `Error` if it is malformed.
  static ShardLayout from_bytes(std::string_view bytes);
  std::string to_bytes() const;

  const std::vector<StoredTensor>& tensors() const { return contents_->tensors; }
  /// The shard's size, which is never 0.
  std::uint64_t bytes() const { return contents_->bytes; }

 private:
  struct Contents {
    std::vector<StoredTensor> tensors;
    std::uint64_t bytes = 0;
    MONARCH_FIELDS(tensors, bytes)
  };
  explicit ShardLayout(Contents contents);

  std::shared_ptr<const Contents> contents_;
};

/// A wanted tensor is the part of a tensor that a reader holds.
struct WantedTensor {
  std::string name;
  std::vector<sharding::Piece> pieces;
};

/// A read plan lists the copies that fill one reader's tensors from a version.
struct ReadPlan {
  struct Read {
    std::size_t wanted = 0;  // the position of its `WantedTensor`
    std::size_t shard = 0;
    const StoredTensor* stored = nullptr;
    sharding::Overlap overlap;
  };

  /// Returns the shards that are read, in rising order.
  std::vector<std::size_t> shards() const;
  /// Returns a byte for each block of a shard, which is 1 if the block is read and otherwise 0.
  std::string blocks(std::size_t shard) const;

  std::vector<Read> reads;
  std::vector<ShardLayout> layouts;  // which own the stored tensors
};

/// A version layout joins the layouts of all shards of a version. Where several ranks store the
/// same piece, readers get the lowest rank's.
class VersionLayout {
 public:
  explicit VersionLayout(std::vector<ShardLayout> shards);

  /// In the order of their first appearance.
  const std::vector<std::string>& names() const { return names_; }
  /// Returns the lowest rank's part of a tensor. Throws `Error` if there is no such name.
  const StoredTensor& first(const std::string& name) const;

  /// Throws `Error` unless the ranks together store each element once, apart from replicas.
  void check_complete() const;
  /// Throws `Error` if two ranks have different values for one part of a tensor. Each rank gives a
  /// checksum for each of its tensors, or none at all.
  void check_replicas_agree(const std::vector<std::vector<std::int64_t>>& checksums) const;
  /// Throws `Error` unless each wanted element is stored exactly once.
  ReadPlan plan(const std::vector<WantedTensor>& wanted) const;

 private:
  struct Source {
    std::size_t shard = 0;
    const StoredTensor* stored = nullptr;
    std::vector<sharding::Piece> pieces;  // those that no lower rank stores
  };
  const std::vector<Source>& sources_of(const std::string& name) const;

  std::vector<ShardLayout> shards_;
  std::vector<std::string> names_;
  std::map<std::string, std::vector<Source>> sources_;
};

}  // namespace monarch::weights
