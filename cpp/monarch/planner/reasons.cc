#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>

#include "monarch/base/error.h"
#include "monarch/planner/search.h"

namespace monarch::planner {

std::string in_units(double bytes) {
  constexpr std::array kUnits{" B", " KiB", " MiB", " GiB", " TiB", " PiB"};
  std::size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); bytes /= 1024) ++unit;
  return text(std::fixed, std::setprecision(unit > 0 && bytes < 100 ? 1 : 0), bytes, kUnits[unit]);
}

std::string why_not(const Candidate& loser, const Candidate& winner) {
  if (!loser.fits()) {
    const StageCost& stage = loser.fullest();
    return text("needs ", in_units(stage.memory.total()), " where a proc has ",
                in_units(stage.capacity_bytes));
  }
  using Cause = std::pair<double Seconds::*, const char*>;
  constexpr std::array kCauses{
      Cause{&Seconds::compute, "work that is repeated, uneven or in smaller pieces"},
      Cause{&Seconds::recompute, "recomputing activations to fit"},
      Cause{&Seconds::tensor, "exchanging activations between tensor ranks"},
      Cause{&Seconds::expert, "sending tokens to their experts"},
      Cause{&Seconds::context, "exchanging parts of sequences for attention"},
      Cause{&Seconds::shard, "gathering and scattering shards"},
      Cause{&Seconds::data, "summing gradients between copies"},
      Cause{&Seconds::pipeline, "stages waiting for each other"},
      Cause{&Seconds::update, "the optimizer's work on each proc"}};
  const Cause worst = std::ranges::max(kCauses, {}, [&](const Cause& cause) {
    return loser.seconds.*cause.first - winner.seconds.*cause.first;
  });
  const double percent = 100 * (loser.seconds.total() / winner.seconds.total() - 1);
  return text(std::fixed, std::setprecision(percent < 10 ? 1 : 0), percent,
              "% slower: ", worst.second);
}

std::string what_is_missing(const Problem& problem, const Candidate& nearest) {
  const StageCost& stage = nearest.fullest();
  const Memory& memory = stage.memory;
  const Grid grid = nearest.grid;
  const auto unless_1 = [](const char* name, std::uint32_t size) {
    return size == 1 ? std::string() : text(", ", name, "=", size);
  };
  std::string words =
      text("no plan fits: each proc lacks up to ", in_units(stage.excess_bytes()),
           ". The nearest (data=", grid.data, ", shard=", grid.shard, ", tensor=", grid.tensor,
           ", pipeline=", grid.pipeline, unless_1("expert", grid.expert),
           unless_1("context", grid.context), ", micro_batches=", nearest.micro_batches, ") ",
           why_not(nearest, nearest), ": ", in_units(memory.weights), " of weights, ",
           in_units(memory.optimizer), " of optimizer state, ", in_units(memory.gradients),
           " of gradients and ", in_units(memory.activations), " of activations. ");
  double state_bytes = 0;
  for (const Weight& weight : problem.profiles.begin()->second.weights) {
    const double gradient = weight.storage == Storage::table ? 0 : 1;
    state_bytes += weight.bytes * (1 + (weight.is_trained ? gradient + weight.state_ratio : 0));
  }
  const double procs =
      std::ceil(state_bytes * problem.profiles.begin()->first.first / stage.capacity_bytes);
  if (procs > double(problem.cluster.devices.size()))
    return text(words, "The model's state alone takes ", std::fixed, std::setprecision(0), procs,
                " such procs");
  Constraints constraints = problem.constraints;
  for (auto* size : {&constraints.expert, &constraints.context, &constraints.interleave}) {
    if (*size == 1U) size->reset();  // most models allow no other
  }
  if (constraints != Constraints())
    return words + "Leave more of the strategy open, or give it more memory";
  return words + (2 * memory.activations > memory.total()
                      ? "Use shorter samples, bfloat16, or more memory"
                      : "Use more procs, or more memory");
}

}  // namespace monarch::planner
