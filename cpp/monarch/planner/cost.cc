#include "monarch/planner/cost.h"

#include <algorithm>
#include <cmath>

#include "monarch/planner/tables.h"

namespace monarch::planner {
namespace {

// What torch's own machinery does, in operations, and in passes over the bytes concerned.
constexpr double kGatherOperations = 40, kGatherOperationsPerWeight = 6, kGatherPasses = 4;
constexpr double kBucketPasses = 5, kBucketBytes = 25 << 20, kAccumulatePasses = 3;
constexpr double kUpdateOperations = 1, kUpdatePasses = 3;  // and the same twice for each state
constexpr double kTensorOperations = 8, kTransferOperations = 30, kLookupOperations = 40;
constexpr double kHeaderBytes = 4096;  // of each message between stages
constexpr double kMicroBatchOperations = 40, kStepOperations = 100;

double seconds(const Device& device, double operations, double flops, double bytes) {
  const double issuing = operations * device.operation_s;
  const double working = flops / device.flops + bytes / device.bytes_per_s;
  return device.is_gpu ? std::max(issuing, working) : issuing + working;
}

double seconds(const Device& device, const Pass& pass, double rows) {
  return seconds(device, pass.operations, pass.flops_per_row * rows,
                 pass.bytes_per_row * rows + pass.weight_bytes);
}

double freed(const Block& block, double rows) {
  return block.recomputable_bytes * rows + block.cast_bytes;
}

}  // namespace

void CostModel::Holding::add(const Weight& weight, double share) {
  const double own = weight.bytes * share;
  bytes += own;
  ++count;
  if (!weight.is_trained) return;
  trained_bytes += own;
  state_bytes += own * weight.state_ratio;
  largest_bytes = std::max(largest_bytes, own);
}

CostModel::CostModel(const Problem& problem, const Placement& placement,
                     std::uint32_t micro_batches)
    : problem_(problem),
      placement_(placement),
      profile_(problem.profiles.at(placement.grid.tensor)),
      micro_batches_(micro_batches),
      own_(profile_.blocks.size()),
      table_owners_(place_tables(profile_.weights, placement.grid.shard)) {
  for (std::size_t index = 0; index < profile_.weights.size(); ++index) {
    const Weight& weight = profile_.weights[index];
    if (weight.storage == Storage::block) {
      own_.at(weight.blocks.at(0)).add(weight);
    } else {
      others_.push_back(index);
    }
  }
}

double CostModel::micro_rows(const DeviceLoad& load) const {
  return std::max(load.rows / micro_batches_, double(problem_.micro_rows_min));
}

double CostModel::block_seconds(std::uint32_t block) const {
  const DeviceLoad& load = placement_.stages.front().loads.front();
  return seconds(load.device, profile_.blocks[block].forward, micro_rows(load)) +
         seconds(load.device, profile_.blocks[block].backward, micro_rows(load));
}

CostModel::Extras CostModel::extras(std::uint32_t begin, std::uint32_t end) const {
  const double shards = placement_.grid.shard;
  Extras extras;
  std::map<std::uint32_t, Holding> owned_tables;
  for (const std::size_t index : others_) {
    const Weight& weight = profile_.weights[index];
    const auto use = std::ranges::lower_bound(weight.blocks, begin);
    if (use == weight.blocks.end() || *use >= end) continue;
    if (weight.storage == Storage::table) {
      const auto owner = table_owners_[index];
      if (owner) owned_tables[*owner].add(weight);
      extras.tables.add(weight, owner ? 0 : 1 / shards);
      extras.lookup_bytes_per_row += weight.lookup_bytes_per_row;
      continue;
    }
    const bool is_whole = weight.storage == Storage::whole;
    (is_whole ? extras.whole : extras.gathered).add(weight);
    if (weight.is_trained && (weight.blocks.front() < begin || weight.blocks.back() >= end))
      extras.tied_bytes += weight.bytes / (is_whole ? 1 : shards);
  }
  Holding fullest;
  for (const auto& [owner, holding] : owned_tables) {
    if (holding.bytes > fullest.bytes) fullest = holding;
  }
  extras.tables.bytes += fullest.bytes;
  extras.tables.state_bytes += fullest.state_bytes;
  return extras;
}

std::vector<CostModel::Saving> CostModel::savings(std::uint32_t stage, std::uint32_t begin,
                                                  std::uint32_t end) const {
  const StagePlacement& loads = placement_.stages[stage];
  const DeviceLoad& load = loads.loads.front();
  const double in_flight = std::min(micro_batches_, double(placement_.grid.pipeline - stage));
  std::vector<Saving> savings;
  for (std::uint32_t index = begin; index < end; ++index) {
    const Block& block = profile_.blocks[index];
    if (!problem_.constraints.recompute && block.recomputable_bytes > 0) {
      const double cost = micro_batches_ * seconds(load.device, block.forward, micro_rows(load));
      const double gain = freed(block, micro_rows(load)) * in_flight;
      savings.push_back({index, &Choice::recompute, cost / gain});
    }
    if (!problem_.constraints.reshard && loads.shard.size > 1 && own_[index].bytes > 0) {
      const double more = 3 * micro_batches_ - 2;
      const double cost = loads.shard.seconds(more, more * own_[index].bytes);
      const double gain = own_[index].bytes + (micro_batches_ > 1 ? own_[index].trained_bytes : 0);
      savings.push_back({index, &Choice::reshard, cost / gain});
    }
  }
  std::ranges::stable_sort(savings, {}, &Saving::seconds_per_byte);
  return savings;
}

// Follows one backward pass, at the start of which the most micro-batches are in flight.
Memory CostModel::memory(std::uint32_t stage, const StageCost& cost, const Extras& extras,
                         const DeviceLoad& load) const {
  const Grid grid = placement_.grid;
  const double shards = grid.shard;
  const double rows = std::ceil(micro_rows(load));
  const double depth = grid.pipeline - stage;
  const bool is_sharded = grid.shard > 1;
  // Gradients exist before the pass if they accumulate, or are DDP's buckets.
  const bool has_buckets = !is_sharded && grid.data > 1;
  const bool have_gradients = micro_batches_ > 1 || has_buckets;
  // If all micro-batches start at once, only the first pass has them all, and it has no gradients.
  const bool drains = have_gradients && !has_buckets && micro_batches_ <= depth;
  const double in_flight = drains ? micro_batches_ - 1 : std::min(micro_batches_, depth);
  const auto kept = [&](std::uint32_t index) {
    const Block& block = profile_.blocks[index];
    const bool recompute = cost.choices[index - cost.begin].recompute;
    return rows * block.kept_bytes + block.cast_bytes - (recompute ? freed(block, rows) : 0);
  };

  Memory now;
  double all_gradients = 0;
  double largest = 0;
  const auto hold = [&](const Holding& holding, double parts, bool stays_gathered) {
    now.weights += holding.bytes / parts + (stays_gathered ? holding.bytes : 0);
    now.optimizer += holding.state_bytes / parts;
    if (have_gradients) now.gradients += holding.trained_bytes / (stays_gathered ? 1 : parts);
    all_gradients += holding.trained_bytes / parts;
    largest = std::max(largest, holding.largest_bytes / parts);
  };
  hold(extras.whole, 1, false);
  hold(extras.gathered, shards, is_sharded);
  if (!have_gradients) now.gradients += extras.gathered.trained_bytes + extras.whole.trained_bytes;
  now.weights += extras.tables.bytes;
  now.optimizer += extras.tables.state_bytes;
  now.activations += 2 * extras.lookup_bytes_per_row * load.rows * grid.data;
  double resting_weights = now.weights - (is_sharded ? extras.gathered.bytes : 0);
  double micro_batch = 0;
  double unmade = 0;  // the blocks' gradients that the first pass has not come to
  for (std::uint32_t index = cost.begin; index < cost.end; ++index) {
    const bool reshard = cost.choices[index - cost.begin].reshard;
    hold(own_[index], shards, is_sharded && !reshard);
    micro_batch += kept(index);
    unmade += own_[index].trained_bytes / (reshard ? shards : 1);
    resting_weights += own_[index].bytes / shards;
    now.activations += kept(index) * in_flight;
  }

  // An optimizer on a GPU takes all weights at once, and on a CPU one after the other.
  const double update_scratch = load.device.is_gpu ? all_gradients : 2 * largest;
  Memory peak{resting_weights, now.optimizer, all_gradients,
              now.optimizer > 0 ? update_scratch : 0};
  double reducing = 0;  // FSDP keeps the input of a reduce-scatter until the next
  for (std::uint32_t index = cost.end; index-- > cost.begin;) {
    const Block& block = profile_.blocks[index];
    const Holding& own = own_[index];
    const Choice choice = cost.choices[index - cost.begin];
    const bool accumulates = have_gradients && !(is_sharded && choice.reshard);
    Memory working = now;
    working.activations += rows * block.scratch_bytes + (choice.recompute ? freed(block, rows) : 0);
    working.gradients += reducing + (accumulates ? own.largest_bytes : own.trained_bytes);
    if (index + 1 == cost.end || index == cost.begin)
      working.gradients += have_gradients ? extras.gathered.largest_bytes : 0;
    if (is_sharded && choice.reshard)
      working.weights += own.bytes + (index > cost.begin ? own_[index - 1].bytes : 0);
    unmade -= own.trained_bytes / (choice.reshard ? shards : 1);
    const double absent = unmade + (accumulates ? own.largest_bytes : own.trained_bytes / shards);
    if (drains && micro_batch > absent) {  // then the first pass needs more than the second
      working.activations += micro_batch;
      working.gradients -= absent;
    }
    if (working.total() > peak.total()) peak = working;

    now.activations -= kept(index);
    if (is_sharded) reducing = own.trained_bytes;
    if (have_gradients) continue;
    now.gradients += own.trained_bytes / shards;
    if (is_sharded && !choice.reshard) now.weights -= own.bytes;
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

StageCost CostModel::timed(std::uint32_t stage, StageCost cost, const Extras& extras,
                           const DeviceLoad& load) const {
  const StagePlacement& loads = placement_.stages[stage];
  const Device& device = load.device;
  const double micro = micro_batches_;
  const double shards = loads.shard.size;
  const double rows = micro_rows(load);
  const double mean_rows = double(problem_.rows) / placement_.grid.data_ranks();
  Seconds& time = cost.seconds;
  const auto exchange = [&](const CommGroup& group, double collectives, double bytes) {
    cost.sent_bytes += bytes;
    return group.seconds(collectives, bytes);
  };
  // Activations count with the mean rows, so that all ranks' bytes add up.
  const auto exchange_rows = [&](const CommGroup& group, double collectives, double bytes_per_row) {
    cost.sent_bytes += bytes_per_row * mean_rows;
    return group.seconds(collectives * micro, bytes_per_row * rows * micro);
  };
  const auto run = [&](const Pass& pass) {
    time.tensor += exchange_rows(loads.tensor, pass.collectives, pass.sent_bytes_per_row) +
                   micro * seconds(device, pass.collectives * kTensorOperations, 0, 0);
    return micro * seconds(device, pass, rows);
  };

  Holding local;
  double copying = 0;
  const auto hold = [&](const Holding& holding, double parts, bool reshard) {
    local.trained_bytes += holding.trained_bytes / parts;
    local.state_bytes += holding.state_bytes / parts;
    local.count += holding.trained_bytes > 0 ? holding.count : 0;
    time.compute += (micro - 1) * seconds(device, 0, 0, kAccumulatePasses * holding.trained_bytes);
    if (parts == 1 || holding.count == 0) return;
    const double gathers = reshard ? 2 * micro : 1;
    const double reductions = holding.trained_bytes > 0 ? (reshard ? micro : 1) : 0;
    const double bytes = gathers * holding.bytes + reductions * holding.trained_bytes;
    time.shard += exchange(loads.shard, gathers + reductions, loads.shard.share(bytes));
    const double operations = kGatherOperations + kGatherOperationsPerWeight * holding.count;
    copying += seconds(device, (gathers + reductions) * operations, 0, kGatherPasses * bytes);
  };
  hold(extras.gathered, shards, false);
  for (std::uint32_t index = cost.begin; index < cost.end; ++index) {
    const Block& block = profile_.blocks[index];
    const Choice choice = cost.choices[index - cost.begin];
    time.compute += run(block.forward) + run(block.backward);
    if (choice.recompute) time.recompute += run(block.forward);
    hold(own_[index], shards, choice.reshard);
  }
  time.compute += seconds(device, micro * kMicroBatchOperations + kStepOperations, 0, 0);

  const Grid grid = placement_.grid;
  if (grid.tensor * grid.shard * grid.pipeline > 1) {
    double& waiting = grid.tensor > 1 ? time.tensor : grid.shard > 1 ? time.shard : time.pipeline;
    waiting += problem_.cluster.jitter * (time.compute + time.recompute);
  }

  const auto sum = [&](const CommGroup& group, double bytes) {
    if (group.size == 1 || bytes == 0) return 0.0;
    return exchange(group, std::ceil(bytes / kBucketBytes), 2 * group.share(bytes)) +
           seconds(device, 0, 0, kBucketPasses * bytes);
  };
  time.data = sum(loads.data, local.trained_bytes);
  time.data += sum(loads.data_and_shard, extras.whole.trained_bytes);
  hold(extras.whole, 1, false);
  if (device.is_gpu) {  // all but the first gather and the last reduction can hide behind work
    const double exposed = 1.0 / (cost.end - cost.begin);
    const double hidden = std::min(time.shard * (1 - exposed), time.compute);
    time.shard -= hidden;
    time.data -= std::min(time.data * (1 - exposed), (time.compute - hidden) / micro * 2 / 3);
  }
  time.shard += copying;

  const double lookups = extras.lookup_bytes_per_row;
  if (extras.tables.count > 0) {
    time.shard +=
        exchange_rows(loads.shard, 4 * extras.tables.count, 2 * loads.shard.share(lookups));
    if (shards > 1)
      time.shard += seconds(device, micro * extras.tables.count * kLookupOperations, 0, 0);
    time.data +=
        exchange(loads.data, 3 * extras.tables.count, lookups * mean_rows * (loads.data.size - 1));
  }

  const auto transfer = [&](std::uint32_t later_stage, double sent, double received) {
    const CommGroup& group = placement_.stages[later_stage].previous;
    cost.sent_bytes += micro * kHeaderBytes;
    time.pipeline += exchange_rows(group, 2, sent) + group.seconds(0, received * rows * micro) +
                     micro * seconds(device, kTransferOperations, 0, 0);
  };
  if (stage > 0) {
    const Block& first = profile_.blocks[cost.begin];
    transfer(stage, first.returning_bytes, first.arriving_bytes);
  }
  if (stage + 1 < placement_.grid.pipeline) {
    const Block& next = profile_.blocks[cost.end];
    transfer(stage + 1, next.arriving_bytes, next.returning_bytes);
  }
  const double tying = sum(placement_.ends, extras.tied_bytes);
  time.pipeline += tying;

  const double states = local.trained_bytes > 0 ? local.state_bytes / local.trained_bytes : 0;
  time.update =
      (1 + 2 * states) * seconds(device, device.is_gpu ? 0 : kUpdateOperations * local.count, 0,
                                 kUpdatePasses * (local.trained_bytes + lookups * rows * micro));
  cost.closing_s = time.data + time.update + tying;
  return cost;
}

StageCost CostModel::stage(std::uint32_t stage, std::uint32_t begin, std::uint32_t end) const {
  const Extras held = extras(begin, end);
  const std::vector<Saving> options = savings(stage, begin, end);
  const auto with_savings = [&](std::size_t count) {
    StageCost cost{begin, end};
    for (std::uint32_t index = begin; index < end; ++index) {
      cost.choices.push_back(
          {problem_.constraints.recompute == true && profile_.blocks[index].recomputable_bytes > 0,
           problem_.constraints.reshard == true && placement_.grid.shard > 1});
    }
    for (const Saving& saving : std::span(options).first(count))
      cost.choices[saving.block - begin].*saving.choice = true;
    fill_memory(stage, held, cost);
    return cost;
  };
  StageCost cost = with_savings(0);
  if (cost.excess_bytes() > 0) {
    std::size_t too_few = 0;
    std::size_t enough = options.size();
    cost = with_savings(enough);
    while (cost.excess_bytes() == 0 && enough - too_few > 1) {
      const std::size_t middle = (too_few + enough) / 2;
      StageCost tried = with_savings(middle);
      (tried.excess_bytes() > 0 ? too_few : enough) = middle;
      if (enough == middle) cost = std::move(tried);
    }
  }

  StageCost slowest;
  for (const DeviceLoad& load : placement_.stages[stage].loads) {
    StageCost tried = timed(stage, cost, held, load);
    if (tried.seconds.total() >= slowest.seconds.total()) slowest = std::move(tried);
  }
  slowest.sent_bytes *= placement_.grid.stage_ranks();
  return slowest;
}

}  // namespace monarch::planner
