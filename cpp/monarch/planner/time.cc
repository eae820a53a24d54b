#include <algorithm>
#include <cmath>

#include "monarch/planner/cost.h"

// This is the part of the cost model that predicts a stage's time and traffic.
namespace monarch::planner {
namespace {

// What torch's own machinery does, in operations, and in passes over the bytes concerned.
constexpr double kGatherOperations = 40, kGatherOperationsPerWeight = 6, kGatherPasses = 4;
constexpr double kBucketPasses = 5, kBucketBytes = 25 << 20, kAccumulatePasses = 3;
constexpr double kUpdateOperations = 1, kUpdatePasses = 3;  // and the same twice for each state
constexpr double kTensorOperations = 8, kTransferOperations = 30, kLookupOperations = 40;
constexpr double kDispatchOperations = 40, kDispatchPasses = 8;
constexpr double kHeaderBytes = 4096;  // of each message between stages
constexpr double kMicroBatchOperations = 40, kStepOperations = 100;

double work_seconds(const Device& device, double operations, double flops, double bytes) {
  const double issuing = operations * device.operation_s;
  const double working = flops / device.flops + bytes / device.bytes_per_s;
  return device.is_gpu ? std::max(issuing, working) : issuing + working;
}

}  // namespace

/// A `StageTimer` adds up one rank's time and traffic in a step.
class CostModel::StageTimer {
 public:
  StageTimer(const CostModel& model, std::uint32_t stage, const DeviceLoad& load, StageCost& cost)
      : model_(model),
        grid_(model.placement_.grid),
        stage_(stage),
        groups_(model.placement_.stages[stage]),
        load_(load),
        cost_(cost),
        time_(cost.seconds),
        micro_(model.pipeline_.micro_batches),
        rows_(model.micro_rows(load)),
        mean_rows_(double(model.problem_.rows) / grid_.data_ranks()) {}

  void run(const Extras& extras) {
    hold(extras.gathered, groups_.shard, false);
    for (std::size_t position = 0; position < cost_.blocks.size(); ++position)
      run_block(cost_.blocks[position], cost_.choices[position]);
    const double passes = micro_ * model_.pipeline_.chunks;
    time_.compute += work(passes * kMicroBatchOperations + kStepOperations, 0);
    if (grid_.stage_ranks() * grid_.pipeline > grid_.data) {
      double& waiting = grid_.tensor > 1     ? time_.tensor
                        : grid_.shards() > 1 ? time_.shard
                                             : time_.pipeline;
      waiting += model_.problem_.cluster.jitter * (time_.compute + time_.recompute);
    }
    time_.data = sum(groups_.data, local_.trained_bytes);
    time_.data += sum(groups_.replicated, extras.whole.trained_bytes);
    hold(extras.whole, groups_.shard, false);
    if (load_.device.is_gpu) hide_behind_work();
    time_.shard += copying_s_;
    look_up(extras);
    pass_activations();
    const double tying_s = sum(model_.placement_.stages[0].previous, extras.tied_bytes);
    time_.pipeline += tying_s;
    update(extras);
    cost_.closing_s = time_.data + time_.update + tying_s;
  }

 private:
  double work(double operations, double bytes) const {
    return work_seconds(load_.device, operations, 0, bytes);
  }

  double exchange(const CommGroup& group, double collectives, double bytes) {
    cost_.sent_bytes += bytes;
    return group.seconds(collectives, bytes);
  }

  // Activations count with the mean rows, so that all ranks' bytes add up.
  double exchange_rows(const CommGroup& group, double collectives, double bytes_per_row) {
    cost_.sent_bytes += bytes_per_row * mean_rows_;
    return group.seconds(collectives * micro_, bytes_per_row * rows_ * micro_);
  }

  double all_to_all_rows(const CommGroup& group, double collectives, double bytes_per_row) {
    cost_.sent_bytes += bytes_per_row * mean_rows_;
    return group.all_to_all_seconds(collectives * micro_, bytes_per_row * rows_ * micro_);
  }

  double sum(const CommGroup& group, double bytes) {
    if (group.size == 1 || bytes == 0) return 0;
    return exchange(group, std::ceil(bytes / kBucketBytes), 2 * group.share(bytes)) +
           work(0, kBucketPasses * bytes);
  }

  void run_block(std::uint32_t index, Choice choice) {
    const Block& block = model_.profile_.blocks[index];
    time_.compute += run_pass(index, block.forward) + run_pass(index, block.backward);
    if (choice.recompute != Recompute::none) {
      const bool is_all = choice.recompute == Recompute::all;
      time_.recompute += run_pass(index, is_all ? block.forward : block.selective);
    }
    hold(model_.own_[index].dense, groups_.shard, choice.reshard);
    hold(model_.own_[index].experts, groups_.expert_shard, choice.reshard);
  }

  /// Adds the pass's collectives, and returns the time of its own work.
  double run_pass(std::uint32_t index, const Pass& pass) {
    const Block& block = model_.profile_.blocks[index];
    time_.tensor += exchange_rows(groups_.tensor, pass.collectives, pass.sent_bytes_per_row) +
                    micro_ * work(pass.collectives * kTensorOperations, 0);
    time_.context +=
        all_to_all_rows(groups_.context, pass.context_collectives, pass.context_bytes_per_row) +
        micro_ * work(pass.context_collectives * kTensorOperations, 0);
    if (grid_.expert > 1 && block.routed_bytes > 0) {
      // A token goes once to each rank that has any of its experts, and comes back from it.
      const double ranks = grid_.expert;
      const double copies = ranks * (1 - std::pow(1 - 1 / ranks, block.experts_per_token));
      const double bytes = block.routed_bytes * copies;
      time_.expert += all_to_all_rows(groups_.expert, 4, 2 * groups_.expert.share(bytes)) +
                      micro_ * work(kDispatchOperations, kDispatchPasses * bytes * rows_);
    }
    return micro_ * model_.pass_seconds(index, pass, load_);
  }

  void hold(const Holding& holding, const CommGroup& group, bool reshard) {
    if (holding.count == 0) return;
    local_.trained_bytes += holding.trained_bytes / holding.parts;
    local_.state_bytes += holding.state_bytes / holding.parts;
    local_.updated_whole_bytes += holding.updated_whole_bytes / holding.parts;
    local_.count += holding.trained_bytes > 0 ? holding.count : 0;
    const double summed_bytes = holding.trained_bytes / (reshard ? holding.parts : 1);
    time_.compute += (micro_ - 1) * work(0, kAccumulatePasses * summed_bytes);
    if (holding.parts == 1) return;
    const double gathers = reshard ? 2 * micro_ : 1;
    const double reductions = holding.trained_bytes > 0 ? (reshard ? micro_ : 1) : 0;
    const double bytes = gathers * holding.gathered_bytes + reductions * holding.trained_bytes;
    time_.shard += exchange(group, gathers + reductions, group.share(bytes));
    const double operations = kGatherOperations + kGatherOperationsPerWeight * holding.count;
    // On a GPU only one of the two copies is on the stream that computes.
    const double passes = load_.device.is_gpu ? kGatherPasses / 2 : kGatherPasses;
    copying_s_ += work((gathers + reductions) * operations, passes * bytes);
  }

  /// All but the first gather and the last reduction can hide behind the work.
  void hide_behind_work() {
    const double exposed = 1.0 / double(cost_.blocks.size());
    const double hidden = std::min(time_.shard * (1 - exposed), time_.compute + time_.recompute);
    time_.shard -= hidden;
    const double left_s = std::max(time_.compute - hidden, 0.0);
    time_.data -= std::min(time_.data * (1 - exposed), left_s / micro_ * 2 / 3);
  }

  void look_up(const Extras& extras) {
    const double tables = extras.tables.count;
    const double bytes = extras.lookup_bytes_per_row;
    if (tables == 0) return;
    time_.shard += exchange_rows(groups_.shard, 4 * tables, 2 * groups_.shard.share(bytes));
    if (grid_.shards() > 1) time_.shard += work(micro_ * tables * kLookupOperations, 0);
    time_.data += exchange(groups_.data, 3 * tables, bytes * mean_rows_ * (grid_.data - 1));
  }

  void pass_activations() {
    const std::vector<Block>& blocks = model_.profile_.blocks;
    // On a GPU, only the transfers that fill and drain the pipeline keep a stage waiting.
    const double passes = micro_ * model_.pipeline_.chunks;
    const double exposed = load_.device.is_gpu ? std::min(grid_.pipeline / passes, 1.0) : 1;
    double transfers_s = 0;
    const auto transfer = [&](std::uint32_t later_stage, double sent, double received) {
      const CommGroup& group = model_.placement_.stages[later_stage % grid_.pipeline].previous;
      cost_.sent_bytes += micro_ * kHeaderBytes;
      transfers_s += exchange_rows(group, 2, sent) + group.seconds(0, received * rows_ * micro_);
      time_.pipeline += micro_ * work(kTransferOperations, 0);
    };
    const std::vector<std::uint32_t>& own = cost_.blocks;
    for (std::size_t position = 0; position < own.size(); ++position) {
      const std::uint32_t index = own[position];
      if (position == 0 ? index > 0 : own[position - 1] + 1 != index)
        transfer(stage_, blocks[index].returning_bytes, blocks[index].arriving_bytes);
      const std::uint32_t next = index + 1;
      if (position + 1 == own.size() ? next < blocks.size() : own[position + 1] != next)
        transfer(stage_ + 1, blocks[next].arriving_bytes, blocks[next].returning_bytes);
    }
    time_.pipeline += std::max(transfers_s * exposed, transfers_s - time_.compute);
  }

  void update(const Extras& extras) {
    const double trained = local_.trained_bytes;
    const double states = trained > 0 ? local_.state_bytes / trained : 0;
    const double operations = load_.device.is_gpu ? 0 : kUpdateOperations * local_.count;
    const double bytes = trained + extras.lookup_bytes_per_row * rows_ * micro_;
    time_.update = (1 + 2 * states) * work(operations, kUpdatePasses * bytes);
    if (local_.updated_whole_bytes == 0) return;
    // The weight and its gradient go to the rank that updates it, and the weight comes back.
    const double holders = grid_.shards() * grid_.tensor;
    const double sent = 3 * local_.updated_whole_bytes * (holders - 1) / holders;
    cost_.sent_bytes += sent;
    time_.update +=
        (grid_.shards() > 1 ? groups_.shard : groups_.tensor).all_to_all_seconds(2, sent);
  }

  const CostModel& model_;
  Grid grid_;
  std::uint32_t stage_;
  const StagePlacement& groups_;
  const DeviceLoad& load_;
  StageCost& cost_;
  Seconds& time_;
  double micro_;
  double rows_;  // of a micro-batch
  double mean_rows_;
  Holding local_;  // after sharding
  double copying_s_ = 0;
};

double CostModel::pass_seconds(std::uint32_t block, const Pass& pass,
                               const DeviceLoad& load) const {
  const double rows = micro_rows(load);
  const OwnWeights& own = own_[block];
  const double weight_bytes = std::max(pass.weight_bytes * own.share - own.spared_bytes, 0.0);
  return work_seconds(load.device, pass.operations, pass.flops_per_row * rows,
                      pass.bytes_per_row * rows + weight_bytes);
}

StageCost CostModel::timed(std::uint32_t stage, StageCost cost, const Extras& extras,
                           const DeviceLoad& load) const {
  StageTimer(*this, stage, load, cost).run(extras);
  return cost;
}

}  // namespace monarch::planner
