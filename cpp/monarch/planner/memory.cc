#include <algorithm>
#include <cmath>

#include "monarch/planner/cost.h"

// This is the part of the cost model that predicts a stage's peak of memory.
namespace monarch::planner {

double CostModel::freed_bytes(std::uint32_t block, Recompute recompute, double rows) const {
  if (recompute == Recompute::none) return 0;
  const Block& profile = profile_.blocks[block];
  const bool is_all = recompute == Recompute::all;
  return rows * (is_all ? profile.recomputable_bytes : profile.selective_bytes) +
         own_[block].cast_bytes;
}

// Follows one backward pass, at the start of which the most micro-batches are in flight.
Memory CostModel::memory(std::uint32_t stage, const StageCost& cost, const Extras& extras,
                         const DeviceLoad& load) const {
  const Grid grid = placement_.grid;
  const double micro = pipeline_.micro_batches;
  const double rows = std::ceil(micro_rows(load));
  const bool is_sharded = grid.shards() > 1;
  // Gradients exist before the pass if they accumulate, or are DDP's buckets.
  const bool has_buckets = !is_sharded && grid.data > 1;
  const bool have_gradients = micro > 1 || has_buckets;
  // If all micro-batches start at once, only the first pass has them all, and it has no gradients.
  const bool drains =
      have_gradients && !has_buckets && pipeline_.chunks == 1 && micro <= grid.pipeline - stage;
  const double waiting = drains ? micro - 1 : in_flight(stage);
  const auto kept = [&](std::size_t position) {
    const std::uint32_t index = cost.blocks[position];
    return rows * profile_.blocks[index].kept_bytes + own_[index].cast_bytes -
           freed_bytes(index, cost.choices[position].recompute, rows);
  };
  const auto gathered = [](const Holding& each) {
    return each.parts > 1 ? each.gathered_bytes : 0;
  };

  Memory now;
  Memory update;  // during the optimizer's step
  double largest = 0;
  double unmade = 0;  // the blocks' gradients that the first pass has not come to
  const auto hold = [&](const Holding& holding, bool reshard) {
    const double gradient = holding.trained_bytes / (reshard ? holding.parts : 1);
    now.weights += holding.bytes / holding.parts + (reshard ? 0 : gathered(holding));
    // The rank that updates a weight keeps another copy of it, and gathers its gradient.
    const double copies = holding.parts * grid.tensor > 1 ? holding.updated_whole_bytes : 0;
    now.optimizer += (holding.state_bytes + copies) / holding.parts;
    if (have_gradients) now.gradients += gradient;
    update.weights += holding.bytes / holding.parts;
    update.gradients += (holding.trained_bytes + 3 * copies) / holding.parts;
    largest = std::max(largest, holding.largest_bytes / holding.parts);
    return gradient;
  };
  hold(extras.whole, false);
  hold(extras.gathered, false);
  if (!have_gradients) {
    now.gradients +=
        extras.gathered.trained_bytes * extras.gathered.narrowing() + extras.whole.trained_bytes;
  }
  now.weights += extras.tables.bytes;
  update.weights += extras.tables.bytes;
  now.optimizer += extras.tables.state_bytes;
  now.activations += 2 * extras.lookup_bytes_per_row * load.rows * grid.data;
  double micro_batch = 0;
  for (std::size_t position = 0; position < cost.blocks.size(); ++position) {
    const OwnWeights& own = own_[cost.blocks[position]];
    const bool reshard = cost.choices[position].reshard;
    unmade += hold(own.dense, reshard) + hold(own.experts, reshard);
    micro_batch += kept(position);
  }
  now.activations += micro_batch * waiting;

  // An optimizer on a GPU takes all weights at once, and on a CPU one after the other.
  update.optimizer = now.optimizer;
  if (now.optimizer > 0) update.activations = load.device.is_gpu ? update.gradients : 2 * largest;
  Memory peak = update;
  double reducing = 0;  // FSDP keeps the input of a reduce-scatter until the next
  for (std::size_t position = cost.blocks.size(); position-- > 0;) {
    const std::uint32_t index = cost.blocks[position];
    const Choice choice = cost.choices[position];
    Memory working = now;
    working.activations +=
        rows * profile_.blocks[index].scratch_bytes + freed_bytes(index, choice.recompute, rows);
    working.gradients += std::exchange(reducing, 0);
    if (have_gradients && (position == 0 || position + 1 == cost.blocks.size()))
      working.gradients += extras.gathered.largest_bytes * extras.gathered.narrowing();
    double absent = 0;
    for (const auto member : {&OwnWeights::dense, &OwnWeights::experts}) {
      const Holding& own = own_[index].*member;
      const bool reshard = choice.reshard && own.parts > 1;
      const bool accumulates = have_gradients && !reshard && own.narrowing() == 1;
      working.gradients += accumulates ? own.largest_bytes : own.trained_bytes * own.narrowing();
      if (reshard) {
        working.weights += gathered(own);
        if (position > 0) working.weights += gathered(own_[cost.blocks[position - 1]].*member);
      }
      unmade -= own.trained_bytes / (reshard ? own.parts : 1);
      absent += accumulates ? own.largest_bytes : own.trained_bytes / own.parts;
      if (own.parts > 1) reducing = std::max(reducing, own.trained_bytes);
      if (have_gradients) continue;
      now.gradients += own.trained_bytes / own.parts;
      if (!reshard) now.weights -= gathered(own);
    }
    if (drains &&
        micro_batch > unmade + absent) {  // then the first pass needs more than the second
      working.activations += micro_batch;
      working.gradients -= unmade + absent;
    }
    if (working.total() > peak.total()) peak = working;
    now.activations -= kept(position);
  }
  return peak;
}

void CostModel::fill_memory(std::uint32_t stage, const Extras& extras, StageCost& cost) const {
  std::optional<double> least_room;
  for (const DeviceLoad& load : placement_.stages[stage].loads) {
    const Memory needed = memory(stage, cost, extras, load);
    const double room = load.device.memory_bytes - needed.total();
    if (least_room && room >= *least_room) continue;
    least_room = room;
    cost.memory = needed;
    cost.capacity_bytes = load.device.memory_bytes;
  }
}

}  // namespace monarch::planner
