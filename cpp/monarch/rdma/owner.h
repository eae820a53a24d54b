#pragma once

#include "monarch/rdma/proc_state.h"

// This is the side of a buffer's owner. It runs on threads of its own, and checks every access
// against the registry.
namespace monarch::rdma {

/// How long a drop waits for transfers that are under way. Then it fails, and the memory is
/// released when they end.
inline constexpr Duration kDropTimeout = std::chrono::seconds(10);

/// Answers the proc's `kRdmaInbox`, until that closes.
void serve_requests(ProcState& state);
/// Serves one client, until the pipe or the proc state closes.
void serve_pipe(ProcState& state, std::unique_ptr<bulk::Pipe> pipe);

}  // namespace monarch::rdma
