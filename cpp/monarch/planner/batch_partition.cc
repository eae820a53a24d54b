#include "monarch/planner/batch_partition.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "monarch/base/error.h"

namespace monarch::planner {

std::vector<std::uint32_t> apportion(std::uint32_t total, const std::vector<double>& weights) {
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  if (!(sum > 0) || std::ranges::min(weights) < 0)
    throw Error(Code::invalid_argument, "shares must not be negative, nor all zero");
  std::vector<std::uint32_t> counts;
  // Each of the rest goes to whoever would then finish first.
  std::set<std::pair<double, std::size_t>> finishes;
  std::uint32_t left = total;
  for (const double weight : weights) {
    counts.push_back(std::min(std::uint32_t(total * weight / sum), left));
    left -= counts.back();
    if (weight > 0) finishes.emplace((counts.back() + 1) / weight, counts.size() - 1);
  }
  for (; left > 0; --left) {
    const std::size_t index = finishes.extract(finishes.begin()).value().second;
    finishes.emplace((++counts[index] + 1) / weights[index], index);
  }
  return counts;
}

std::vector<std::pair<std::uint32_t, std::uint32_t>> partition_batch(
    std::uint32_t rows, const std::vector<std::uint32_t>& planned, std::uint32_t micro_batches,
    std::uint32_t rows_min, std::uint32_t data_rank) {
  if (rows == 0 || micro_batches == 0 || rows_min == 0 || data_rank >= planned.size())
    throw Error(Code::invalid_argument, "there is nothing to deal, or nobody to take it");
  const std::uint32_t unit = std::min(rows_min, rows);
  const std::uint32_t units = rows / unit;
  const std::vector<std::uint32_t> shares = apportion(units, {planned.begin(), planned.end()});
  const std::uint32_t most = std::ranges::max(shares);
  const std::uint32_t planned_most = std::ranges::max(planned);
  const std::uint32_t size_max =
      std::max((planned_most + micro_batches - 1) / micro_batches / unit, 1U);
  const std::uint32_t count =
      std::max(std::min(micro_batches, most), (most + size_max - 1) / size_max);

  std::uint32_t first = std::accumulate(shares.begin(), shares.begin() + data_rank, 0U);
  std::vector<std::pair<std::uint32_t, std::uint32_t>> parts;
  for (const std::uint32_t size : apportion(shares[data_rank], std::vector<double>(count, 1))) {
    const bool is_last = size > 0 && first + size == units;
    parts.emplace_back(first * unit, size * unit + (is_last ? rows % unit : 0));
    first += size;
  }
  return parts;
}

}  // namespace monarch::planner
