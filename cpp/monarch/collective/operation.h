#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "monarch/base/time.h"
#include "monarch/collective/reduction.h"

namespace monarch::collective {

/// A verb is the kind of a collective or of a point-to-point operation.
enum class Verb : std::uint8_t {
  barrier,
  broadcast,       // one output, in place
  reduce,          // one output, in place
  all_reduce,      // one output, in place
  reduce_scatter,  // an input for each rank, and one output
  all_gather,      // one input, and an output for each rank
  gather,          // one input, and only the root has outputs
  scatter,         // one output. The root has an input for each rank
  all_to_all,      // an input and an output for each rank
  send,            // one input
  receive,         // one output
};

const char* name_of(Verb verb);

using Bytes = std::span<char>;
inline constexpr int kAnyRank = -1;

/// A request describes an operation and its memory. Where there is an array for each rank, a single
/// one stands for its equal parts.
struct Request {
  Verb verb = Verb::barrier;
  DataType type;
  std::vector<Bytes> inputs;
  std::vector<Bytes> outputs;
  int root = 0;  // or the peer
  Reduction reduction = Reduction::sum;
  double factor = 1;
  std::int64_t tag = 0;
  Duration timeout{};  // of a collective. If it is positive, it replaces the group's
};

/// A fingerprint is what all ranks of a collective must agree on. They compare theirs first.
struct Fingerprint {
  DataType type;
  std::uint64_t bytes = 0;
  std::uint64_t sizes_digest = 0;  // of the parts, if they differ
  double factor = 1;
  std::int32_t root = 0;
  Verb verb = Verb::barrier;
  Reduction reduction = Reduction::sum;
  std::uint16_t padding = 0;

  bool operator==(const Fingerprint&) const = default;
  /// Such as "all_reduce (sum) of 1024 float32".
  std::string describe() const;
};

/// An operation is a request that has been checked. Its memory is in use until it is done.
struct Operation : Request {
  /// Throws `Error` if it is not a valid request for this rank.
  Operation(Request request, int rank, int ranks);

  bool is_point_to_point() const { return verb == Verb::send || verb == Verb::receive; }

  Fingerprint fingerprint;
  std::optional<Reducer> reducer;
  std::uint64_t id = 0;
  bool announces_end = false;
  std::atomic<bool> done = false;
  std::string error;  // once it is done; empty for success
};

}  // namespace monarch::collective
