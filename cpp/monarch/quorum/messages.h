#pragma once

#include <cstdint>
#include <limits>
#include <string>

#include "monarch/base/time.h"

// What the coordinator and the ranks of its replicas say to each other.
namespace monarch::quorum {

/// One life of a replica: its replacement has the same index, and another id. Never 0.
using ReplicaId = std::uint64_t;
using Step = std::uint64_t;
inline constexpr Step kAllSteps = std::numeric_limits<Step>::max();

enum class Act : std::uint8_t {
  // For the program that runs the replicas.
  start,      // `replica`, as number `index`
  evict,      // kill `replica`, which has failed as `cause` and `text` say
  dismiss,    // kill `replica`, which is not needed
  close,      // fail whoever waits for others in `scope`
  committed,  // `replica` took part in the steps up to `until`
  rewound,    // the run goes on from `step`
  note,       // a failure that costs no replica, with `cause` and `text`
  end,        // the last. With `text`, the run has failed
  // For every rank of `replica`, in order. Those with a `order_id` are answered by a `Report`.
  load,     // the newest checkpoint, if there is one
  serve,    // publish the state in `scope`, and from now on each committed sum
  release,  // the state in `scope`, and its sums before `step`
  fetch,    // the state at `step` from `scope`
  replay,   // fetch the sum of the steps from `step` to `until`, and on `commit` apply it
  train,    // the steps from `step` to `until`, as `position` of the `members` that meet in `scope`
  audit,    // only report a digest
  abandon,  // the work in `scope`. This one must not wait behind the others
  commit,   // The three decisions, of which `replay` and `train` each get one.
  retry,
  skip,
  save,    // a checkpoint of `step`, in the background
  finish,  // leave the loop
};

enum class Cause : std::uint8_t { none, stalled, diverged, link, non_finite, checkpoint };

struct Order {
  Act act = Act::end;
  ReplicaId replica = 0;
  std::uint32_t index = 0;
  std::uint64_t order_id = 0;
  std::uint64_t scope = 0;
  Step step = 0;
  Step until = 0;
  std::uint32_t position = 0;
  std::uint32_t members = 0;
  bool digest = false;           // report one of the state at `step`
  bool check_each_part = false;  // the last try was not finite, so look at each part
  double count = 0;              // with `commit` after `train`: the sum of the reports' counts
  Cause cause = Cause::none;
  std::string text;
};

enum class Result : std::uint8_t { done, failed, non_finite };

struct Report {
  std::uint64_t order_id = 0;
  Result result = Result::done;
  std::string text;  // why it failed, or which samples were not finite
  double count = 0;
  Step step = 0;  // what `load` found
  std::string digest;
  Duration digest_took{};
};

/// What the script asks for. All ranks must agree on the `description`, which covers the rest.
struct RunParameters {
  Step total = 0;
  Step stride = 1;                // steps in one commit
  std::uint64_t backlog_max = 1;  // sums kept for a joiner. Past it, the others wait
  std::string description;
};

/// A rank sends one at each `pulse_interval`, if it can.
struct Pulse {
  std::uint64_t progress = 0;  // counts up
  bool waiting = false;        // for other replicas, or for the coordinator
  bool paused = false;         // at a breakpoint
  Duration grace{};            // added to its time
};

}  // namespace monarch::quorum
