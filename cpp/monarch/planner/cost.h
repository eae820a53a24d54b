#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "monarch/planner/placement.h"
#include "monarch/planner/problem.h"

// The cost model: what one stage of a pipeline needs, in time, traffic and memory.
namespace monarch::planner {

/// A choice says how one block saves memory.
struct Choice {
  bool recompute = false;
  /// Frees the gathered weights after each pass, and reduces the gradients of each micro-batch.
  bool reshard = false;
};

/// This is a device's memory in bytes, by its use.
struct Memory {
  double weights = 0;
  double optimizer = 0;
  double gradients = 0;
  double activations = 0;  // and all else that comes and goes

  double total() const { return weights + optimizer + gradients + activations; }
};

/// This is the time of a step, by its cause.
struct Seconds {
  double compute = 0;
  double recompute = 0;
  double tensor = 0;
  double shard = 0;
  double data = 0;
  double pipeline = 0;  // transfers, and waiting for other stages
  double update = 0;

  double total() const { return compute + recompute + tensor + shard + data + pipeline + update; }
};

/// This is the cost of one step on a stage's slowest device and on its fullest.
struct StageCost {
  std::uint32_t begin = 0;
  std::uint32_t end = 0;
  std::vector<Choice> choices;
  Seconds seconds;
  double closing_s = 0;  // the part of that which follows the last micro-batch
  Memory memory;
  double capacity_bytes = 0;
  double sent_bytes = 0;  // by all its ranks

  double excess_bytes() const { return std::max(memory.total() - capacity_bytes, 0.0); }
};

/// The cost model estimates the time and memory of a stage, for one placement and number of
/// micro-batches.
class CostModel {
 public:
  /// Keeps references to `problem` and `placement`.
  CostModel(const Problem& problem, const Placement& placement, std::uint32_t micro_batches);

  /// Returns the cost with the fastest choices that fit, or else with those that need the least
  /// memory.
  StageCost stage(std::uint32_t stage, std::uint32_t begin, std::uint32_t end) const;
  /// A quick measure of a block's time, for a first guess at the cuts.
  double block_seconds(std::uint32_t block) const;

 private:
  /// Sums over some weights, before they are sharded.
  struct Holding {
    double bytes = 0;
    double trained_bytes = 0;
    double state_bytes = 0;
    double largest_bytes = 0;
    double count = 0;
    void add(const Weight& weight, double share = 1);
  };
  /// What a stage holds besides its blocks' own weights.
  struct Extras {
    Holding gathered, whole, tables;
    double tied_bytes = 0;  // of gradients that are summed with other stages'
    double lookup_bytes_per_row = 0;
  };
  struct Saving {
    std::uint32_t block;
    bool Choice::* choice;
    double seconds_per_byte;
  };

  Extras extras(std::uint32_t begin, std::uint32_t end) const;
  std::vector<Saving> savings(std::uint32_t stage, std::uint32_t begin, std::uint32_t end) const;
  Memory memory(std::uint32_t stage, const StageCost& cost, const Extras& extras,
                const DeviceLoad& load) const;
  void fill_memory(std::uint32_t stage, const Extras& extras, StageCost& cost) const;
  /// Also gives the bytes that one rank sends.
  StageCost timed(std::uint32_t stage, StageCost cost, const Extras& extras,
                  const DeviceLoad& load) const;
  double micro_rows(const DeviceLoad& load) const;

  const Problem& problem_;
  const Placement& placement_;
  const Profile& profile_;
  double micro_batches_;
  std::vector<Holding> own_;         // by block
  std::vector<std::size_t> others_;  // the weights that are no one block's
  std::vector<std::optional<std::uint32_t>> table_owners_;
};

}  // namespace monarch::planner
