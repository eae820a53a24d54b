#pragma once

#include <cstddef>
#include <deque>
#include <optional>
#include <vector>

namespace monarch::planner {

/// This notices ranks whose speed has changed for good, against the others and the plan's first
/// steps.
class StragglerWatch {
 public:
  static constexpr std::size_t kWarmUpSteps = 1, kBaselineSteps = 3, kLastingSteps = 8;
  static constexpr double kFactorMin = 1.5;      // in every one of the lasting steps
  static constexpr double kStepShareMin = 0.05;  // of a step's time; less is not worth a new plan

  /// `busy_s` is each rank's time in its own work. After a lasting change, returns the factor by
  /// which each rank has slowed, 1 for most, and takes the new speeds as the baseline.
  std::optional<std::vector<double>> observe(const std::vector<double>& busy_s, double step_s);

 private:
  std::size_t steps_ = 0;
  std::vector<double> baseline_s_;
  std::deque<std::vector<double>> recent_;  // factors
};

}  // namespace monarch::planner
