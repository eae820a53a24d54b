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
constexpr std::uint32_t kChunksMax = 8;
constexpr std::size_t kKeptPerGridMax = 8;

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
  require(problem.constraints.interleave != 0U && problem.experts > 0, "a chunk and an expert");
  for (const auto& [key, profile] : problem.profiles)
    require(key.first > 0 && key.second > 0 && !profile.blocks.empty(), "profiles with blocks");
}

Cuts openings(const Profile& profile) {
  Cuts places{0};
  for (std::uint32_t index = 1; index < profile.blocks.size(); ++index) {
    if (profile.blocks[index].can_begin_stage) places.push_back(index);
  }
  places.push_back(std::uint32_t(profile.blocks.size()));
  return places;
}

/// Returns the divisors of `number` that a constraint allows.
std::vector<std::uint32_t> sizes(std::uint32_t number, std::optional<std::uint32_t> fixed) {
  std::vector<std::uint32_t> found;
  for (std::uint32_t size = 1; size <= number; ++size) {
    if (number % size == 0 && fixed.value_or(size) == size) found.push_back(size);
  }
  return found;
}

std::vector<Grid> grids(const Problem& problem) {
  const Constraints& constraints = problem.constraints;
  std::vector<Grid> all;
  for (const auto& [key, profile] : problem.profiles) {
    const auto [tensor, context] = key;
    const auto ranks = std::uint32_t(problem.cluster.devices.size());
    if (ranks % (tensor * context) != 0 || constraints.tensor.value_or(tensor) != tensor ||
        constraints.context.value_or(context) != context)
      continue;
    const std::size_t chunks_max = openings(profile).size() - 1;
    for (const std::uint32_t pipeline : sizes(ranks / tensor / context, constraints.pipeline)) {
      const std::uint32_t chunks = constraints.interleave.value_or(1);
      if (std::size_t{pipeline} * chunks > chunks_max || (pipeline == 1 && chunks > 1)) continue;
      const std::uint32_t rest = ranks / tensor / context / pipeline;
      for (const std::uint32_t expert :
           sizes(std::gcd(rest, problem.experts), constraints.expert)) {
        for (const std::uint32_t shard : sizes(rest / expert, constraints.shard)) {
          const std::uint32_t data = rest / expert / shard;
          if (constraints.data.value_or(data) == data)
            all.push_back({data, shard, tensor, pipeline, expert, context});
        }
      }
    }
  }
  return all;
}

/// Powers of two, and the most that the model's blocks allow.
std::vector<std::uint32_t> chunk_counts(const Problem& problem, Grid grid, const Cuts& places) {
  if (problem.constraints.interleave) return {*problem.constraints.interleave};
  const auto most = grid.pipeline == 1 ? 1 : std::uint32_t(places.size() - 1) / grid.pipeline;
  std::vector<std::uint32_t> counts;
  for (std::uint32_t power = 1; power < most && power <= kChunksMax; power *= 2)
    counts.push_back(power);
  if (most <= kChunksMax) counts.push_back(most);
  return counts;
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

/// In 1F1B the slowest stage sets the pace, and each other stage adds the time of one
/// micro-batch in one chunk.
Candidate candidate_of(const CostModel& model, const Placement& placement, const Cuts& cuts) {
  const auto [stages, chunks, micro_batches] = model.pipeline();
  Candidate candidate{placement.grid, micro_batches, chunks};
  double rounds_s = 0;
  double closing_s = 0;
  for (std::uint32_t stage = 0; stage < stages; ++stage) {
    std::vector<std::uint32_t> blocks;
    for (std::size_t chunk = stage; chunk + 1 < cuts.size(); chunk += stages) {
      for (std::uint32_t block = cuts[chunk]; block < cuts[chunk + 1]; ++block)
        blocks.push_back(block);
    }
    const StageCost& cost = candidate.stages.emplace_back(model.stage(stage, std::move(blocks)));
    candidate.sent_bytes += cost.sent_bytes;
    rounds_s += (cost.seconds.total() - cost.closing_s) / micro_batches;
    closing_s = std::max(closing_s, cost.closing_s);
  }
  const auto pace = [](const StageCost& cost) { return cost.seconds.total() - cost.closing_s; };
  const StageCost& slowest = *std::ranges::max_element(candidate.stages, {}, pace);
  candidate.seconds = slowest.seconds;
  const double pace_s = pace(slowest);
  // With fewer micro-batches than stages, each one's way through all stages takes the longest.
  const double passes_s =
      std::max(pace_s + std::max(rounds_s - pace_s / micro_batches, 0.0) / chunks,
               rounds_s + pace_s * (micro_batches - 1) / micro_batches / chunks);
  candidate.seconds.pipeline += passes_s - pace_s + closing_s - slowest.closing_s;
  return candidate;
}

void refine(const Problem& problem, Candidate& candidate) {
  const Placement placement(problem.cluster, candidate.grid, problem.rows);
  CostModel model(problem, placement);
  model.set_schedule(candidate.micro_batches, 1);
  Score bound{candidate.fullest().excess_bytes(), std::numeric_limits<double>::infinity()};
  if (candidate.fits()) bound.second = candidate.seconds.total();
  const Cuts places = openings(problem.profile_for(candidate.grid));
  if (const auto cuts = best_cuts(model, places, candidate.grid.pipeline, bound)) {
    Candidate other = candidate_of(model, placement, *cuts);
    other.rows = placement.rows;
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
    const Cuts places = openings(problem.profile_for(grid));
    CostModel model(problem, placement);
    std::vector<Candidate> found;
    for (const std::uint32_t count : micro_batch_counts(problem, placement)) {
      for (const std::uint32_t chunks : chunk_counts(problem, grid, places)) {
        model.set_schedule(count, chunks);
        const Cuts cuts = even_cuts(model, places, grid.pipeline * chunks);
        found.push_back(candidate_of(model, placement, cuts));
      }
    }
    std::ranges::stable_sort(found, {}, score);
    found.resize(std::min(found.size(), kKeptPerGridMax));
    for (Candidate& candidate : found) all.emplace_back(std::move(candidate)).rows = placement.rows;
  }
  std::ranges::stable_sort(all, {}, score);
  std::size_t refined[2] = {};  // of those that fit, and of those that other cuts may make fit
  for (Candidate& candidate : all) {
    const bool has_plain_stages = candidate.grid.pipeline > 1 && candidate.interleave == 1;
    if (has_plain_stages && refined[candidate.fits() ? 0 : 1]++ < kRefinedMax)
      refine(problem, candidate);
  }
  std::ranges::stable_sort(all, {}, score);
  std::map<Grid, int> seen;
  std::erase_if(all, [&](const Candidate& candidate) { return seen[candidate.grid]++ > 0; });
  return all;
}

}  // namespace monarch::planner
