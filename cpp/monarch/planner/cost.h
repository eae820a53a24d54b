#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "monarch/planner/placement.h"
#include "monarch/planner/problem.h"
#include "monarch/planner/schedule.h"

// The cost model: what one stage of a pipeline needs, in time, traffic and memory.
namespace monarch::planner {

/// A choice says how one block saves memory.
struct Choice {
  Recompute recompute = Recompute::none;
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
  double expert = 0;
  double context = 0;
  double shard = 0;
  double data = 0;
  double pipeline = 0;  // transfers, and waiting for other stages
  double update = 0;

  double total() const {
    return compute + recompute + tensor + expert + context + shard + data + pipeline + update;
  }
};

/// This is the cost of one step on a stage's slowest device and on its fullest.
struct StageCost {
  std::vector<std::uint32_t> blocks;  // in order
  std::vector<Choice> choices;        // for each of those
  Seconds seconds;
  double closing_s = 0;  // the part of that which follows the last micro-batch
  Memory memory;
  double capacity_bytes = 0;
  double sent_bytes = 0;  // by all its ranks

  double excess_bytes() const { return std::max(memory.total() - capacity_bytes, 0.0); }
};

/// The cost model estimates the time and memory of a stage, for one placement and schedule.
class CostModel {
 public:
  /// Keeps references to `problem` and `placement`.
  CostModel(const Problem& problem, const Placement& placement);

  void set_schedule(std::uint32_t micro_batches, std::uint32_t chunks);
  Pipeline pipeline() const { return pipeline_; }

  /// Returns the cost with the fastest choices that fit, or else with those that need the least
  /// memory.
  StageCost stage(std::uint32_t stage, std::vector<std::uint32_t> blocks) const;
  /// The same for the blocks from `begin` up to `end`.
  StageCost stage(std::uint32_t stage, std::uint32_t begin, std::uint32_t end) const;
  /// A quick measure of a block's time, for a first guess at the cuts.
  double block_seconds(std::uint32_t block) const;

 private:
  /// Sums over some weights that FSDP takes together, before it shards them.
  struct Holding {
    double parts = 1;  // into which it does
    double bytes = 0;
    double gathered_bytes = 0;  // which may have a narrower type
    double trained_bytes = 0;
    double state_bytes = 0;
    double updated_whole_bytes = 0;
    double largest_bytes = 0;
    double count = 0;
    void add(const Weight& weight, double share = 1);
    /// The bytes of a gradient before it is reduced, for each of the weight's own.
    double narrowing() const { return bytes > 0 && parts > 1 ? gathered_bytes / bytes : 1; }
  };
  /// The weights that belong to one block alone.
  struct OwnWeights {
    Holding dense, experts;
    double share = 1;  // of the profile's weights, which has all experts
    double cast_bytes = 0;
    /// What a pass of the profile reads and writes for casts that narrow gathers make needless.
    double spared_bytes = 0;
  };
  /// What a stage holds besides its blocks' own weights.
  struct Extras {
    Holding gathered, whole, tables;
    double tied_bytes = 0;  // of gradients that are summed with other stages'
    double lookup_bytes_per_row = 0;
  };
  struct Saving {
    std::size_t position;  // among the stage's blocks
    Choice choice;         // which adds to the earlier ones
    double seconds_per_byte;
  };

  Extras extras(std::span<const std::uint32_t> blocks) const;
  Choice fixed_choice(std::uint32_t block) const;
  std::vector<Saving> savings(std::uint32_t stage, std::span<const std::uint32_t> blocks) const;
  double micro_rows(const DeviceLoad& load) const;
  /// In micro-batches over all of the stage's chunks.
  double in_flight(std::uint32_t stage) const;

  // These are in memory.cc.
  double freed_bytes(std::uint32_t block, Recompute recompute, double rows) const;
  Memory memory(std::uint32_t stage, const StageCost& cost, const Extras& extras,
                const DeviceLoad& load) const;
  void fill_memory(std::uint32_t stage, const Extras& extras, StageCost& cost) const;

  // These are in time.cc.
  class StageTimer;
  double pass_seconds(std::uint32_t block, const Pass& pass, const DeviceLoad& load) const;
  /// Also gives the bytes that one rank sends.
  StageCost timed(std::uint32_t stage, StageCost cost, const Extras& extras,
                  const DeviceLoad& load) const;

  const Problem& problem_;
  const Placement& placement_;
  const Profile& profile_;
  Pipeline pipeline_;
  std::vector<OwnWeights> own_;  // by block
  /// For each block, the weights that it uses and that are no one block's.
  std::vector<std::vector<std::size_t>> others_;
  std::vector<std::optional<std::uint32_t>> table_owners_;
};

}  // namespace monarch::planner
