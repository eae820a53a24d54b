#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "monarch/io/fd.h"
#include "monarch/wire/control.h"

namespace monarch::io {

/// Runs `command` in a session of its own, with default signal handling, no input, and `control`
/// as its only descriptor beyond the standard ones. Without `out` and `err` it shares ours.
/// Throws `Error` if it cannot start.
pid_t start_process(const control::Command& command, const Fd& control, const Fd& out = {},
                    const Fd& err = {});
/// Waits for a child, which somebody else may already have reaped.
void reap(pid_t child);

/// Waits, for a second at most, until a child that was sent SIGSTOP has stopped or ended.
void await_stopped(pid_t child);

/// Makes orphaned descendants children of this process, so that it can find and end them.
void adopt_orphans();
/// Kills and reaps the descendants of a process that has called `adopt_orphans`, except for the
/// children that `spare` accepts, and theirs. `spare` is asked after each listing of the children.
void end_descendants(const std::function<bool(pid_t)>& spare = [](pid_t) { return false; });

/// A new private folder for temporary files. Empty if none can be made.
std::string make_scratch_directory();
void remove_scratch_directory(const std::string& path);

/// Readable once `pid` has ended. Empty where the kernel has no pidfd.
Fd watch_process(pid_t pid);
/// Lifts the soft limit on descriptors: each peer needs two.
void allow_many_descriptors();
/// Opens /dev/null on closed standard descriptors, so that nothing of ours is taken for one.
void fill_standard_descriptors();

/// Returns a count that changes in both parent and child whenever this process forks. It counts
/// from the first call.
std::uint32_t fork_count();
/// Returns a count that changes only in the child of a fork.
std::uint32_t fork_depth();

/// Returns the bytes that malloc has given out and not got back, or 0 before glibc 2.33.
std::size_t heap_bytes();

std::uint64_t random_number();
std::string host_name();
std::vector<std::string> environment_variables();

}  // namespace monarch::io
