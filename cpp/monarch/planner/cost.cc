#include "monarch/planner/cost.h"

#include <algorithm>
#include <numeric>

#include "monarch/planner/tables.h"

namespace monarch::planner {
namespace {

constexpr double kCastPasses = 1.5;  // over the wide bytes, and over half as many narrow ones

}  // namespace

void CostModel::Holding::add(const Weight& weight, double share) {
  const double own = weight.bytes * share;
  bytes += own;
  gathered_bytes += own * weight.gathered_share;
  ++count;
  if (!weight.is_trained) return;
  trained_bytes += own;
  state_bytes += own * weight.state_ratio;
  if (weight.is_updated_whole) updated_whole_bytes += own;
  largest_bytes = std::max(largest_bytes, own);
}

CostModel::CostModel(const Problem& problem, const Placement& placement)
    : problem_(problem),
      placement_(placement),
      profile_(problem.profile_for(placement.grid)),
      pipeline_{placement.grid.pipeline},
      own_(profile_.blocks.size()),
      others_(profile_.blocks.size()),
      table_owners_(place_tables(profile_.weights, placement.grid.shards())) {
  const Grid grid = placement.grid;
  for (std::size_t index = 0; index < profile_.weights.size(); ++index) {
    const Weight& weight = profile_.weights[index];
    if (weight.storage != Storage::block) {
      for (const std::uint32_t block : weight.blocks) others_.at(block).push_back(index);
    } else if (weight.is_expert && grid.expert > 1) {
      own_.at(weight.blocks.at(0)).experts.add(weight, 1.0 / grid.expert);
    } else {
      own_.at(weight.blocks.at(0)).dense.add(weight);
    }
  }
  for (std::size_t block = 0; block < own_.size(); ++block) {
    OwnWeights& own = own_[block];
    own.dense.parts = grid.shards();
    own.experts.parts = grid.shard * grid.context;
    const double all = own.dense.bytes + own.experts.bytes * grid.expert;
    own.cast_bytes = profile_.blocks[block].cast_bytes;
    if (all == 0) continue;
    own.share = (own.dense.bytes + own.experts.bytes) / all;
    // What is gathered in the narrow type needs no cast.
    const auto cast = [](const Holding& each) { return each.narrowing() < 1 ? 0 : each.bytes; };
    own.cast_bytes *= (cast(own.dense) + cast(own.experts)) / all;
    own.spared_bytes = kCastPasses * (all * own.share - cast(own.dense) - cast(own.experts));
  }
}

void CostModel::set_schedule(std::uint32_t micro_batches, std::uint32_t chunks) {
  pipeline_ = {placement_.grid.pipeline, chunks, micro_batches};
}

double CostModel::micro_rows(const DeviceLoad& load) const {
  return std::max(double(load.rows) / pipeline_.micro_batches, double(problem_.micro_rows_min));
}

double CostModel::in_flight(std::uint32_t stage) const {
  return double(passes_in_flight(pipeline_, stage)) / pipeline_.chunks;
}

double CostModel::block_seconds(std::uint32_t block) const {
  const DeviceLoad& load = placement_.stages.front().loads.front();
  return pass_seconds(block, profile_.blocks[block].forward, load) +
         pass_seconds(block, profile_.blocks[block].backward, load);
}

CostModel::Extras CostModel::extras(std::span<const std::uint32_t> blocks) const {
  const double shards = placement_.grid.shards();
  const auto is_here = [&](std::uint32_t block) {
    return std::ranges::binary_search(blocks, block);
  };
  Extras extras;
  extras.gathered.parts = shards;
  std::map<std::uint32_t, Holding> owned_tables;
  for (const std::uint32_t block : blocks) {
    for (const std::size_t index : others_[block]) {
      const Weight& weight = profile_.weights[index];
      const bool is_shared = weight.blocks.size() > 1;
      if (is_shared && *std::ranges::find_if(weight.blocks, is_here) != block) continue;
      if (weight.storage == Storage::table) {
        const auto owner = table_owners_[index];
        if (owner) owned_tables[*owner].add(weight);
        extras.tables.add(weight, owner ? 0 : 1 / shards);
        extras.lookup_bytes_per_row += weight.lookup_bytes_per_row;
        continue;
      }
      const bool is_whole = weight.storage == Storage::whole;
      (is_whole ? extras.whole : extras.gathered).add(weight);
      if (is_shared && weight.is_trained && !std::ranges::all_of(weight.blocks, is_here))
        extras.tied_bytes += weight.bytes / (is_whole ? 1 : shards);
    }
  }
  Holding fullest;
  for (const auto& [owner, holding] : owned_tables) {
    if (holding.bytes > fullest.bytes) fullest = holding;
  }
  extras.tables.bytes += fullest.bytes;
  extras.tables.state_bytes += fullest.state_bytes;
  return extras;
}

Choice CostModel::fixed_choice(std::uint32_t block) const {
  const Constraints& constraints = problem_.constraints;
  Choice choice{constraints.recompute.value_or(Recompute::none),
                constraints.reshard == true && placement_.grid.shards() > 1};
  if (choice.recompute == Recompute::selective && profile_.blocks[block].selective_bytes == 0)
    choice.recompute = Recompute::all;
  if (profile_.blocks[block].recomputable_bytes == 0) choice.recompute = Recompute::none;
  return choice;
}

std::vector<CostModel::Saving> CostModel::savings(std::uint32_t stage,
                                                  std::span<const std::uint32_t> blocks) const {
  const StagePlacement& loads = placement_.stages[stage];
  const DeviceLoad& load = loads.loads.front();
  const double micro = pipeline_.micro_batches;
  std::vector<Saving> savings;
  for (std::size_t position = 0; position < blocks.size(); ++position) {
    const std::uint32_t index = blocks[position];
    const Block& block = profile_.blocks[index];
    double spent_s = 0;
    double freed = 0;
    const auto offer = [&](Recompute recompute, const Pass& pass) {
      const double cost_s = micro * pass_seconds(index, pass, load);
      const double gain = freed_bytes(index, recompute, micro_rows(load)) * in_flight(stage);
      if (gain > freed)
        savings.push_back({position, {recompute}, (cost_s - spent_s) / (gain - freed)});
      spent_s = cost_s;
      freed = gain;
    };
    if (!problem_.constraints.recompute && block.recomputable_bytes > 0) {
      if (block.selective_bytes > 0) offer(Recompute::selective, block.selective);
      offer(Recompute::all, block.forward);
    }
    const double more = 3 * micro - 2;
    double cost_s = 0;
    double gain = 0;
    for (const auto& [holding, group] : {std::pair(&own_[index].dense, &loads.shard),
                                         std::pair(&own_[index].experts, &loads.expert_shard)}) {
      if (holding->parts == 1 || holding->bytes == 0) continue;
      cost_s += group->seconds(more, more * holding->gathered_bytes);
      gain += holding->gathered_bytes + (micro > 1 ? holding->trained_bytes : 0);
    }
    if (!problem_.constraints.reshard && gain > 0)
      savings.push_back({position, {.reshard = true}, cost_s / gain});
  }
  std::ranges::stable_sort(savings, {}, &Saving::seconds_per_byte);
  return savings;
}

StageCost CostModel::stage(std::uint32_t stage, std::uint32_t begin, std::uint32_t end) const {
  std::vector<std::uint32_t> blocks(end - begin);
  std::iota(blocks.begin(), blocks.end(), begin);
  return this->stage(stage, std::move(blocks));
}

StageCost CostModel::stage(std::uint32_t stage, std::vector<std::uint32_t> blocks) const {
  StageCost cost{std::move(blocks)};
  const Extras held = extras(cost.blocks);
  const auto fits_with = [&](std::span<const Saving> taken) {
    cost.choices.clear();
    for (const std::uint32_t block : cost.blocks) cost.choices.push_back(fixed_choice(block));
    for (const Saving& saving : taken) {
      Choice& choice = cost.choices[saving.position];
      choice = {std::max(choice.recompute, saving.choice.recompute),
                choice.reshard || saving.choice.reshard};
    }
    fill_memory(stage, held, cost);
    return cost.excess_bytes() == 0;
  };
  if (!fits_with({})) {
    const std::vector<Saving> options = savings(stage, cost.blocks);
    if (fits_with(options)) {
      std::size_t too_few = 0;
      std::size_t enough = options.size();
      while (enough - too_few > 1) {
        const std::size_t middle = (too_few + enough) / 2;
        (fits_with(std::span(options).first(middle)) ? enough : too_few) = middle;
      }
      fits_with(std::span(options).first(enough));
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
