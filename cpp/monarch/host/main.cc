// monarch-host HOST_ID CONTROLLER_PID, started by a controller's runtime.
//
// It is two processes, so that the death of either leaves nothing behind: the agent, and a parent
// that only waits to end whatever the agent leaves.

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <span>

#include "monarch/host/agent.h"
#include "monarch/io/process.h"

namespace monarch {
namespace {

void serve(HostId host, pid_t controller_pid, const std::string& scratch) {
  Fd controller(control::kDescriptor);
  or_throw(fcntl(controller.get(), F_SETFD, FD_CLOEXEC), "find the controller's socket");
  allow_many_descriptors();
  // A scheduler signals every process of a job. The controller's end is what ends the agent, so
  // that a controller that handles the signal can still use its actors.
  sigset_t blocked;
  sigemptyset(&blocked);
  for (const int signal : {SIGCHLD, SIGPIPE, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2}) {
    sigaddset(&blocked, signal);
  }
  pthread_sigmask(SIG_BLOCK, &blocked, nullptr);

  adopt_orphans();
  if (const pid_t agent = or_throw(fork(), "fork the agent"); agent != 0) {
    controller = {};
    reap(agent);
  } else {
    adopt_orphans();
    Agent(host, std::move(controller), controller_pid, scratch).run();
  }
}

}  // namespace
}  // namespace monarch

int main(int argc, char** argv) {
  const std::span arguments(argv, argc);
  if (arguments.size() != 3) {
    std::fputs("monarch-host is started by the monarch library, not by hand\n", stderr);
    return 2;
  }
  const std::string scratch = monarch::make_scratch_directory();
  int status = 0;
  try {
    monarch::serve(monarch::HostId{std::stoull(arguments[1])}, std::stoi(arguments[2]), scratch);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "monarch: the host agent failed: %s\n", error.what());
    status = 1;
  }
  monarch::end_descendants();
  monarch::remove_scratch_directory(scratch);
  return status;
}
