#include "monarch/planner/search.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "monarch/base/error.h"

namespace monarch::planner {
namespace {

// Every candidate gets cuts that even out the work. So many of the best then get the best cuts.
constexpr std::size_t kRefinedMax = 24;

using Cuts = std::vector<std::uint32_t>;  // where each stage begins, and the last one ends
using Score = std::pair<double, double>;  // bytes too many, and seconds

Score score(const Candidate& candidate) {
  return {candidate.fullest().excess_bytes(), candidate.seconds.total()};
}

void check(const Problem& problem) {
  const auto require = [](bool holds, const char* what) {
    if (!holds) throw Error(Code::invalid_argument, "the planner needs ", what);
  };
  const Cluster& cluster = problem.cluster;
  require(!cluster.devices.empty() && problem.rows > 0, "a device and a row");
  require(problem.constraints.micro_batches != 0U && problem.micro_rows_min > 0, "a micro-batch");
  for (const Device& device : cluster.devices)
    require(device.flops > 0 && device.bytes_per_s > 0, "devices with speeds above 0");
  require(cluster.inner.bytes_per_s > 0 && cluster.outer.bytes_per_s > 0, "links above 0");
  for (const auto& [tensor, profile] : problem.profiles)
    require(tensor > 0 && !profile.blocks.empty(), "profiles with blocks");
}

Cuts openings(const Profile& profile) {
  Cuts places{0};
  for (std::uint32_t index = 1; index < profile.blocks.size(); ++index) {
    if (profile.blocks[index].can_begin_stage) places.push_back(index);
  }
  places.push_back(std::uint32_t(profile.blocks.size()));
  return places;
}

std::vector<Grid> grids(const Problem& problem) {
  const auto ranks = std::uint32_t(problem.cluster.devices.size());
  const Constraints& constraints = problem.constraints;
  std::vector<Grid> all;
  for (const auto& [tensor, profile] : problem.profiles) {
    if (ranks % tensor != 0 || constraints.tensor.value_or(tensor) != tensor) continue;
    const std::size_t stages_max = openings(profile).size() - 1;
    for (std::uint32_t pipeline = 1; pipeline <= stages_max; ++pipeline) {
      if (ranks / tensor % pipeline != 0 || constraints.pipeline.value_or(pipeline) != pipeline)
        continue;
      const std::uint32_t rest = ranks / tensor / pipeline;
      for (std::uint32_t shard = 1; shard <= rest; ++shard) {
        const std::uint32_t data = rest / shard;
        if (rest % shard == 0 && constraints.shard.value_or(shard) == shard &&
            constraints.data.value_or(data) == data)
          all.push_back({data, shard, tensor, pipeline});
      }
    }
  }
  return all;
}

/// For each power of two, the counts that make so many micro-batches, or micro-batches so large.
std::vector<std::uint32_t> micro_batch_counts(const Problem& problem, const Placement& placement) {
  if (problem.constraints.micro_batches) return {*problem.constraints.micro_batches};
  const std::uint32_t most =
      std::max(std::ranges::max(placement.rows) / problem.micro_rows_min, 1U);
  std::vector<std::uint32_t> counts;
  for (std::uint64_t power = 1; power <= most; power *= 2)
    counts.insert(counts.end(), {std::uint32_t(power), std::uint32_t((most + power - 1) / power)});
  std::ranges::sort(counts);
  // NOLINTNEXTLINE(modernize-use-ranges): clang 14 cannot compile a subrange
  counts.erase(std::unique(counts.begin(), counts.end()), counts.end());
  return counts;
}

Cuts even_cuts(const CostModel& model, const Cuts& places, std::uint32_t stages) {
  std::vector<double> before{0};
  for (std::uint32_t block = 0; block < places.back(); ++block)
    before.push_back(before.back() + model.block_seconds(block));
  Cuts cuts{0};
  std::size_t place = 0;
  for (std::uint32_t stage = 1; stage < stages; ++stage) {
    const double due = before.back() * stage / stages;
    const auto miss = [&](std::size_t at) { return std::abs(before[places[at]] - due); };
    ++place;
    while (place + (stages - stage) + 1 < places.size() && miss(place + 1) <= miss(place)) ++place;
    cuts.push_back(places[place]);
  }
  cuts.push_back(places.back());
  return cuts;
}

/// The cuts with the best worst stage, among those with no stage worse than `bound`.
std::optional<Cuts> best_cuts(const CostModel& model, const Cuts& places, std::uint32_t stages,
                              Score bound) {
  struct Path {
    Score worst;
    Cuts cuts;
  };
  std::map<std::size_t, Path> paths{{0, {{0, 0}, {0}}}};  // by the place that they have reached
  const std::size_t last = places.size() - 1;
  for (std::uint32_t stage = 0; stage < stages; ++stage) {
    std::map<std::size_t, Path> longer;
    const std::size_t end_max = last - (stages - stage - 1);
    for (const auto& [begin, path] : paths) {
      for (std::size_t end = stage + 1 == stages ? last : begin + 1; end <= end_max; ++end) {
        const StageCost cost = model.stage(stage, places[begin], places[end]);
        const Score own{cost.excess_bytes(), cost.seconds.total()};
        if (Score(own.first, cost.seconds.compute) > bound) break;  // and so are longer stages
        const Score worst{std::max(path.worst.first, own.first),
                          std::max(path.worst.second, own.second)};
        const auto known = longer.find(end);
        if (own > bound || (known != longer.end() && known->second.worst <= worst)) continue;
        Path& next = longer[end] = {worst, path.cuts};
        next.cuts.push_back(places[end]);
      }
    }
    paths = std::move(longer);
  }
  return paths.contains(last) ? std::optional(paths[last].cuts) : std::nullopt;
}

/// In 1F1B the slowest stage sets the pace, and each other stage adds one micro-batch's time.
Candidate candidate_of(const CostModel& model, const Placement& placement,
                       std::uint32_t micro_batches, const Cuts& cuts) {
  Candidate candidate{placement.grid, micro_batches, placement.rows};
  double rounds_s = 0;
  double closing_s = 0;
  for (std::uint32_t stage = 0; stage + 1 < cuts.size(); ++stage) {
    const StageCost& cost =
        candidate.stages.emplace_back(model.stage(stage, cuts[stage], cuts[stage + 1]));
    candidate.sent_bytes += cost.sent_bytes;
    rounds_s += (cost.seconds.total() - cost.closing_s) / micro_batches;
    closing_s = std::max(closing_s, cost.closing_s);
  }
  const auto pace = [](const StageCost& cost) { return cost.seconds.total() - cost.closing_s; };
  const StageCost& slowest = *std::ranges::max_element(candidate.stages, {}, pace);
  candidate.seconds = slowest.seconds;
  candidate.seconds.pipeline +=
      std::max(rounds_s - pace(slowest) / micro_batches, 0.0) + closing_s - slowest.closing_s;
  return candidate;
}

void refine(const Problem& problem, Candidate& candidate) {
  const Placement placement(problem.cluster, candidate.grid, problem.rows);
  const CostModel model(problem, placement, candidate.micro_batches);
  Score bound{candidate.fullest().excess_bytes(), std::numeric_limits<double>::infinity()};
  if (candidate.fits()) bound.second = candidate.seconds.total();
  const Cuts places = openings(problem.profiles.at(candidate.grid.tensor));
  if (const auto cuts = best_cuts(model, places, candidate.grid.pipeline, bound)) {
    Candidate other = candidate_of(model, placement, candidate.micro_batches, *cuts);
    if (score(other) < score(candidate)) candidate = std::move(other);
  }
}

}  // namespace

const StageCost& Candidate::fullest() const {
  return *std::ranges::max_element(
      stages, {}, [](const StageCost& cost) { return cost.memory.total() - cost.capacity_bytes; });
}

std::vector<Candidate> search(const Problem& problem) {
  check(problem);
  std::vector<Candidate> all;
  for (const Grid grid : grids(problem)) {
    const Placement placement(problem.cluster, grid, problem.rows);
    const Cuts places = openings(problem.profiles.at(grid.tensor));
    for (const std::uint32_t count : micro_batch_counts(problem, placement)) {
      const CostModel model(problem, placement, count);
      all.push_back(candidate_of(model, placement, count, even_cuts(model, places, grid.pipeline)));
    }
  }
  std::ranges::stable_sort(all, {}, score);
  std::size_t refined[2] = {};  // of those that fit, and of those that other cuts may make fit
  for (Candidate& candidate : all) {
    if (candidate.grid.pipeline > 1 && refined[candidate.fits() ? 0 : 1]++ < kRefinedMax)
      refine(problem, candidate);
  }
  std::ranges::stable_sort(all, {}, score);
  std::map<Grid, int> seen;
  std::erase_if(all, [&](const Candidate& candidate) { return seen[candidate.grid]++ > 0; });
  return all;
}

}  // namespace monarch::planner
