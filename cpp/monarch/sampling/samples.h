#pragma once

#include <cstdint>
#include <vector>

// This decides which replica and rank takes which samples. Checkpoints depend on the order, so
// `mix` and `shuffled` never change.
namespace monarch::sampling {

/// A span is a run of positions in the endless sequence of samples that a run consumes.
struct Span {
  std::uint64_t first = 0;
  std::uint64_t count = 0;
};

/// This divides each step's global batch among replicas, their ranks and micro-batches.
class Batching {
 public:
  /// Throws `Error` if the ranks of one replica could not have equally many parts, none empty.
  Batching(std::uint64_t global_batch, std::uint64_t micro_batch, std::uint64_t data_ranks);

  /// Returns what the replica at `position` among `members` takes of a step. The first always gets
  /// some.
  Span share(std::uint64_t step, std::uint64_t position, std::uint64_t members) const;
  /// Returns the micro-batches that one of a replica's ranks takes of its share.
  std::vector<Span> parts(Span share, std::uint64_t data_rank) const;

 private:
  std::uint64_t global_batch_;
  std::uint64_t micro_batch_;
  std::uint64_t data_ranks_;
};

/// Derives a seed for one use of `seed`.
std::uint64_t mix(std::uint64_t seed, std::uint64_t use);

/// The sample at `position`, where each epoch is another permutation of the data set.
std::uint64_t shuffled(std::uint64_t position, std::uint64_t dataset_size, std::uint64_t seed);

}  // namespace monarch::sampling
