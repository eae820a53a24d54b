#pragma once

#include <functional>

#include "monarch/telemetry/json.h"

namespace monarch::telemetry {

/// For a part of a process that its runtime does not own, such as a process group. While this
/// lives, `describe` is called whenever the process is inspected: on any thread, and one at a time.
class Witness {
 public:
  explicit Witness(std::function<Json()> describe);
  Witness(const Witness&) = delete;
  Witness& operator=(const Witness&) = delete;
  ~Witness();

  static std::vector<Json> hear_all();

 private:
  std::function<Json()> describe_;
};

}  // namespace monarch::telemetry
