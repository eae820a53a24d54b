#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>

#include "monarch/base/fields.h"
#include "monarch/base/time.h"

// This file has the messages between the coordinator and the ranks of its replicas.
namespace monarch::quorum {

/// Names one life of a replica, whose replacement has the same index and another id. Never 0.
using ReplicaId = std::uint64_t;
using Step = std::uint64_t;
inline constexpr Step kAllSteps = std::numeric_limits<Step>::max();
inline constexpr std::uint32_t kAllRanks = std::numeric_limits<std::uint32_t>::max();

/// An `Act` says what an `Order` asks for. The comments name the fields that it uses. A *scope* is
/// a part of the store in which ranks meet.
enum class Act : std::uint8_t {
  // For the program that runs the replicas.
  start,      // start `replica`, as number `index`
  evict,      // kill `replica`, which has failed as `cause` and `text` say
  dismiss,    // kill `replica`, which is not needed
  close,      // fail whoever waits for others in `scope`
  committed,  // `replica` took part in the steps up to `until`. `text` has its records
  rewound,    // the run goes on from `step`
  note,       // report a failure that costs no replica, with `cause` and `text`
  end,        // the last order. If it has a `text`, the run has failed
  // For every rank of `replica`, in order. Those with an `order_id` are answered by a `Report`.
  load,     // load the newest checkpoint, if there is one
  serve,    // publish the state in `scope`, and from now on each committed sum
  release,  // drop the state in `scope`, and its sums before `step`
  fetch,    // fetch the state at `step` from `scope`
  replay,   // fetch the sum of the steps from `step` to `until`, and on `commit` apply it
  train,    // train from `step` to `until`, as `position` of the `members` that meet in `scope`
  audit,    // only report a digest
  abandon,  // give up the work in `scope`. This order must not wait behind the others
  commit,   // The three decisions, of which `replay` and `train` each get one.
  retry,
  skip,
  save,    // write a checkpoint of `step`, in the background
  finish,  // leave the loop
};

inline bool is_for_ranks(Act act) { return act > Act::end; }

/// A `Cause` is a kind of failure that the coordinator itself finds.
enum class Cause : std::uint8_t { none, stalled, diverged, link, non_finite, checkpoint };

/// An `Order` is one instruction of the coordinator.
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
  bool digest = false;           // report a digest of the state at `step`
  bool check_each_part = false;  // the last attempt was not finite, so find the samples
  double count = 0;              // with `commit` after `train`: the sum of the reports' counts
  std::uint64_t task = 0;        // with `train`, in a run on demand
  bool is_last = false;          // with a decision on a task: it ends here
  Cause cause = Cause::none;
  std::string text;
  Duration hold_out{};  // with `evict`: no replica is to start on its hosts for so long

  // These are all that a rank needs.
  MONARCH_FIELDS(act, order_id, scope, step, until, position, members, digest, check_each_part,
                 count, task, is_last)
};

enum class Result : std::uint8_t { done, failed, non_finite };

/// A `Report` is one rank's answer to an order.
struct Report {
  std::uint64_t order_id = 0;
  Result result = Result::done;
  std::string text;  // why it failed, or which samples were not finite
  double count = 0;
  Step step = 0;  // what `load` found, or on a task, the optimizer steps once it is committed
  std::string digest;
  Duration digest_took{};
  bool is_last = false;  // the task is to end with this attempt
  /// If its group failed because this rank lost its link to another member: that one's position.
  /// If a fetch failed in its transfer: 0, for the source.
  std::optional<std::uint32_t> lost_peer;
  /// What the user has recorded. Those of several ranks are joined end to end, and never read.
  std::string records;
  /// Who it is from. A relay merges reports that differ only in `count` and `records`, and the
  /// result is from `kAllRanks`.
  std::uint32_t rank = 0;

  MONARCH_FIELDS(order_id, result, text, count, step, digest, digest_took, is_last, lost_peer,
                 records, rank)
};

/// A `Task` is one piece of work for a run on demand. The ranks know what it is by its number.
struct Task {
  std::uint64_t number = 0;  // from 1
  Step trained_steps = 0;    // the optimizer steps so far
  bool needs_audit = false;  // the members must be known to agree before it begins
};

/// `RunParameters` are what the script asks for. All ranks must agree on the `description`, which
/// covers the other fields.
struct RunParameters {
  Step total = 0;
  Step stride = 1;                // steps in one commit
  std::uint64_t backlog_max = 1;  // sums kept for a joiner. Past it, the others wait
  std::string description;
};

/// A `Heartbeat` shows whether a rank makes progress. It sends one at each `heartbeat_interval`.
struct Heartbeat {
  std::uint64_t progress = 0;  // counts up
  bool waiting = false;        // for other replicas, or for the coordinator
  bool paused = false;         // at a breakpoint
  Duration grace{};            // how much longer than the time-out it may take
  std::uint64_t parcels = 0;   // how many parcels of orders it has taken
  std::uint64_t written = 0;   // changes while it gets on with writing a checkpoint

  MONARCH_FIELDS(progress, waiting, paused, grace, parcels, written)
};

}  // namespace monarch::quorum
