#pragma once

#include <functional>

#include "monarch/telemetry/json.h"

namespace monarch::telemetry {

/// A status provider adds to inspections a part of a process that its runtime does not own, such as
/// a process group. While this lives, `describe` is called whenever the process is inspected: on
/// any thread, and one at a time.
class StatusProvider {
 public:
  explicit StatusProvider(std::function<Json()> describe);
  StatusProvider(const StatusProvider&) = delete;
  StatusProvider& operator=(const StatusProvider&) = delete;
  ~StatusProvider();

  static std::vector<Json> describe_all();

 private:
  std::function<Json()> describe_;
};

}  // namespace monarch::telemetry
