#pragma once

#include <string>
#include <vector>

#include "monarch/io/fd.h"
#include "monarch/wire/control.h"

// The two programs that run gateways.
namespace monarch::gateway {

/// Runs the gateway of a controller's host, which its agent has started on `control`. Returns when
/// the controller has ended.
void run_gateway(io::Fd control);

/// An ending is a descriptor that ends a worker once it is readable.
struct Ending {
  io::Fd fd;
  int preempts_by = 0;  // if not 0, the procs are first given notice of this signal
};

/// Runs a worker: one gateway and one agent for each job that dials it. Returns when a job has shut
/// it down, or one of `endings` has come. `host_program` is the path of `monarch-host`.
void run_worker(io::Fd listener, const control::GatewaySetup& setup,
                const std::string& host_program, std::vector<Ending> endings);

}  // namespace monarch::gateway
