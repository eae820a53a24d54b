#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "monarch/planner/cost.h"
#include "monarch/planner/problem.h"

namespace monarch::planner {

/// A candidate is one possible plan, with its estimated cost.
struct Candidate {
  Grid grid;
  std::uint32_t micro_batches = 1;
  std::uint32_t interleave = 1;     // the chunks of each stage
  std::vector<std::uint32_t> rows;  // of each data rank
  std::vector<StageCost> stages;
  Seconds seconds;  // of a step
  double sent_bytes = 0;

  /// The stage with the least room.
  const StageCost& fullest() const;
  bool fits() const { return fullest().excess_bytes() == 0; }
};

/// The best candidate of each grid that the user's constraints and the model allow: first those
/// that fit, the fastest first, and then the others, the nearest first. Throws `Error` for a
/// malformed problem.
std::vector<Candidate> search(const Problem& problem);

/// Says why `loser` is behind `winner`, or else what it lacks, in words.
std::string why_not(const Candidate& loser, const Candidate& winner);

/// Explains a search in which nothing fits, and `nearest` came first.
std::string what_is_missing(const Problem& problem, const Candidate& nearest);

/// Like "1.5 GiB".
std::string in_units(double bytes);

}  // namespace monarch::planner
