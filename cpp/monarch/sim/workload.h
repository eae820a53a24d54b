#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace monarch::sim {

/// An outcome lists the promises that a run has broken, and counts what it has tested.
struct Outcome {
  std::vector<std::string> violations;  // of the promises; empty if all held
  std::uint64_t digest = 0;             // equal for equal seeds
  // How much was put to the test.
  std::uint64_t handled = 0;
  std::uint64_t held_back = 0;  // sends that found no credit
  std::uint64_t failed_calls = 0;
  std::uint64_t failures_reported = 0;
  std::uint64_t restarts = 0;
  std::uint64_t hosts_lost = 0;
  std::uint64_t spares_used = 0;
  std::uint64_t vacancies = 0;
};

/// The conditions say what a random program is exposed to.
struct Conditions {
  /// Stops, cancellations, failing actors, kills, freezes and restarts. With workers, also crashed,
  /// paused and partitioned machines.
  bool faults = false;
  /// The procs are on up to 80 hosts, whose connections are reset now and then.
  bool workers = false;
};

/// Runs a random program: actors spawn meshes and call slices of each other's, through small
/// mailboxes.
///
/// It checks that messages are handled in order and at most once (between survivors, exactly once),
/// that mailboxes stay bounded, that every call and stop ends, that each failure reaches its owner
/// once, and that nothing outlives its owner.
Outcome run_workload(std::uint64_t seed, const Conditions& conditions);

}  // namespace monarch::sim
