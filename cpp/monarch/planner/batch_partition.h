#pragma once

#include <cstdint>
#include <utility>
#include <vector>

// This decides which data rank takes which rows of a batch.
namespace monarch::planner {

/// Returns whole numbers with the sum `total`, in proportion to `weights` as nearly as can be.
std::vector<std::uint32_t> apportion(std::uint32_t total, const std::vector<double>& weights);

/// The first row and the size of each of one data rank's micro-batches. All ranks get equally many,
/// so some may be empty. No other has fewer than `rows_min`, unless the batch has. A batch that is
/// larger than the plan's, which had `planned` rows on each rank, gets more micro-batches.
std::vector<std::pair<std::uint32_t, std::uint32_t>> partition_batch(
    std::uint32_t rows, const std::vector<std::uint32_t>& planned, std::uint32_t micro_batches,
    std::uint32_t rows_min, std::uint32_t data_rank);

}  // namespace monarch::planner
