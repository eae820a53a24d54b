#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "monarch/base/time.h"

// This file has what the coordinator of a single sharded copy hears and says.
//
// A *snapshot* is the training state in CPU memory. It has one *part* for each host that had ranks
// when it was taken. Each host has a *store*, a proc that holds parts.
namespace monarch::elastic {

/// A host's position among all hosts of the trainer, of which the spares come last.
using HostIndex = std::uint32_t;
using Link = std::pair<HostIndex, HostIndex>;
/// Numbers the snapshots from 1.
using SnapshotId = std::uint64_t;

/// A host's store holds nothing unless the host has been `up` ever since it got that.
enum class Health : std::uint8_t {
  unknown,   // the host does not answer, but it may come back or be replaced
  starting,  // the host has answered, and its store is starting
  up,
  gone,  // it will not come back
};

/// A `Source` is where new ranks get their state.
enum class Source : std::uint8_t { first_weights, snapshot, checkpoint };

/// An `Action` says what an order asks for. The comments name the fields that it uses.
enum class Action : std::uint8_t {
  // `next` gives these, one at a time. After the first two, ask again when something has happened.
  proceed,  // run the user's command, and come back once `snapshot_due` has passed
  wait,
  start,    // replace the ranks by new ones on `hosts`, with the state of `source`
  redo,     // repeat the commands since that state
  capture,  // have each rank write its state into its host's store, as `snapshot`
  save,     // write a checkpoint of the present state
  fail,     // the state is lost, as `text` says. This order comes again for ever
  // `take_background` gives these, which go on while the ranks work.
  copy,  // have the store of `to` read `part` of `snapshot` from that of `from`
  drop,  // free `snapshot` in every store
  note,  // show `text` to the user
};

/// An `Instruction` is one order of the coordinator.
struct Instruction {
  Action action = Action::wait;
  SnapshotId snapshot = 0;
  Source source = Source::first_weights;
  std::vector<HostIndex> hosts;
  std::vector<std::vector<HostIndex>> holders;  // with `start` from a snapshot: those of each part
  std::uint32_t part = 0;
  HostIndex from = 0;
  HostIndex to = 0;
  Duration snapshot_due = Duration::max();
  std::string text;
};

}  // namespace monarch::elastic
