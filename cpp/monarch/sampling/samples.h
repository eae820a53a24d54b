#pragma once

#include <cstdint>
#include <vector>

// Who takes which samples. Checkpoints count on the order, so `mix` and `shuffled` never change.
namespace monarch::sampling {

/// Positions in the endless sequence of samples that a run consumes.
struct Span {
  std::uint64_t first = 0;
  std::uint64_t count = 0;
};

class Batching {
 public:
  /// Throws `Error` if the ranks of one replica could not have equally many parts, none empty.
  Batching(std::uint64_t global_batch, std::uint64_t micro_batch, std::uint64_t data_ranks);

  /// What the replica at `position` among `members` takes of a step. The first always gets some.
  Span share(std::uint64_t step, std::uint64_t position, std::uint64_t members) const;
  /// What one of its ranks takes of that.
  std::vector<Span> parts(Span share, std::uint64_t data_rank) const;

 private:
  std::uint64_t global_batch_;
  std::uint64_t micro_batch_;
  std::uint64_t data_ranks_;
};

/// A seed for one use of `seed`.
std::uint64_t mix(std::uint64_t seed, std::uint64_t use);

/// The sample at `position`, where each epoch is another permutation of the data set.
std::uint64_t shuffled(std::uint64_t position, std::uint64_t dataset_size, std::uint64_t seed);

}  // namespace monarch::sampling
