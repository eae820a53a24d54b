#include "monarch/planner/schedule.h"

#include <algorithm>

#include "monarch/base/error.h"

namespace monarch::planner {
namespace {

// The micro-batches go through all chunks in rounds. Each round has one for every stage at least,
// so that the first stage has work until the last one has sent the round's first back.
std::uint32_t rounds_of(Pipeline pipeline) {
  return std::max(pipeline.micro_batches / pipeline.stages, 1U);
}

/// Returns the first micro-batch of a round. No round is larger than the first.
std::uint32_t round_start(Pipeline pipeline, std::uint32_t round) {
  const std::uint32_t rounds = rounds_of(pipeline);
  return pipeline.micro_batches / rounds * round + std::min(round, pipeline.micro_batches % rounds);
}

}  // namespace

std::uint32_t passes_in_flight(Pipeline pipeline, std::uint32_t stage) {
  const std::uint32_t later = pipeline.stages - 1 - stage;
  const std::uint32_t ahead =
      pipeline.chunks == 1 ? later : (pipeline.chunks - 1) * round_start(pipeline, 1) + 2 * later;
  return std::min(ahead + 1, pipeline.micro_batches * pipeline.chunks);
}

std::vector<Action> schedule(Pipeline pipeline, std::uint32_t stage) {
  std::vector<Action> forwards;
  for (std::uint32_t round = 0; round < rounds_of(pipeline); ++round) {
    const std::uint32_t end = round_start(pipeline, round + 1);
    for (std::uint32_t chunk = 0; chunk < pipeline.chunks; ++chunk) {
      for (std::uint32_t each = round_start(pipeline, round); each < end; ++each)
        forwards.push_back({true, chunk, each});
    }
  }
  const std::uint32_t warm_up = passes_in_flight(pipeline, stage);
  std::vector<Action> actions(forwards.begin(), forwards.begin() + warm_up);
  for (std::size_t done = 0; done < forwards.size(); ++done) {
    const Action& mirrored = forwards[done];
    actions.push_back({false, pipeline.chunks - 1 - mirrored.chunk, mirrored.micro_batch});
    if (warm_up + done < forwards.size()) actions.push_back(forwards[warm_up + done]);
  }
  return actions;
}

std::vector<std::vector<std::uint64_t>> timeline(Pipeline pipeline) {
  std::vector<std::vector<Action>> actions(pipeline.stages);
  for (std::uint32_t stage = 0; stage < pipeline.stages; ++stage)
    actions[stage] = schedule(pipeline, stage);
  // A micro-batch's passes are numbered in the order in which they must run.
  const std::uint32_t passes = 2 * pipeline.stages * pipeline.chunks;
  std::vector<std::uint32_t> passes_done(pipeline.micro_batches);
  std::vector<std::uint64_t> ready_at(pipeline.micro_batches);
  std::vector<std::uint64_t> free_at(pipeline.stages);
  std::vector<std::vector<std::uint64_t>> starts(pipeline.stages);
  for (std::uint64_t left = std::uint64_t{passes} * pipeline.micro_batches; left > 0;) {
    const std::uint64_t left_before = left;
    for (std::uint32_t stage = 0; stage < pipeline.stages; ++stage) {
      for (; starts[stage].size() < actions[stage].size(); --left) {
        const auto [is_forward, chunk, micro_batch] = actions[stage][starts[stage].size()];
        const std::uint32_t position = chunk * pipeline.stages + stage;
        if (passes_done[micro_batch] != (is_forward ? position : passes - 1 - position)) break;
        ++passes_done[micro_batch];
        starts[stage].push_back(std::max(free_at[stage], ready_at[micro_batch]));
        free_at[stage] = ready_at[micro_batch] = starts[stage].back() + (is_forward ? 1 : 2);
      }
    }
    if (left == left_before) throw Error(Code::invalid_argument, "the schedule has a deadlock");
  }
  return starts;
}

}  // namespace monarch::planner
