#pragma once

#include <cstdint>
#include <vector>

// A schedule is the list of passes that one stage of a pipeline runs in a step.
namespace monarch::planner {

/// An action is one pass of one micro-batch over one of a stage's chunks. A *chunk* is a run of
/// consecutive blocks. Chunk `c` of stage `s` is the model's chunk `c * stages + s`.
struct Action {
  bool is_forward = true;
  std::uint32_t chunk = 0;
  std::uint32_t micro_batch = 0;
};

/// This is the shape of a pipeline. Each stage has `chunks` chunks.
struct Pipeline {
  std::uint32_t stages = 1;
  std::uint32_t chunks = 1;
  std::uint32_t micro_batches = 1;
};

/// Returns a stage's actions under 1F1B, which is interleaved if it has several chunks.
///
/// Any schedule must give all stages their forward passes in one order, and so their backward
/// passes, because messages between two stages are taken in the order in which they were sent.
std::vector<Action> schedule(Pipeline pipeline, std::uint32_t stage);

/// Returns the most forward passes of that schedule that await their backward pass at once.
std::uint32_t passes_in_flight(Pipeline pipeline, std::uint32_t stage);

/// Returns when each action of each stage begins, if a forward pass takes one tick and a backward
/// pass two. Throws `Error` if the stages would wait for each other for ever.
std::vector<std::vector<std::uint64_t>> timeline(Pipeline pipeline);

}  // namespace monarch::planner
