// The runtime's native program, which the library starts in three ways:
//   monarch-host agent HOST_ID CONTROLLER_PID
//   monarch-host gateway
//   monarch-host worker LISTENER_FD SETUP_FD [PARENT_PID]

#include <fcntl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "monarch/gateway/worker.h"
#include "monarch/host/agent.h"
#include "monarch/io/process.h"
#include "monarch/wire/codec.h"

namespace monarch::host {
namespace {

// A scheduler signals every process of a job. The controller's end is what ends the agent and the
// gateway, so that a controller that handles the signal can still use its actors.
void block_signals() {
  sigset_t blocked;
  sigemptyset(&blocked);
  for (const int signal : {SIGCHLD, SIGPIPE, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2}) {
    sigaddset(&blocked, signal);
  }
  pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
}

// It is two processes, so that the death of either leaves nothing behind: the agent, and a parent
// that only waits to end whatever the agent leaves.
void serve(HostId host, pid_t controller_pid, const std::string& scratch) {
  io::Fd controller(control::kDescriptor);
  or_throw(fcntl(controller.get(), F_SETFD, FD_CLOEXEC), "find the controller's socket");
  block_signals();
  io::adopt_orphans();
  if (const pid_t agent = or_throw(fork(), "fork the agent"); agent != 0) {
    controller = {};
    io::reap(agent);
  } else {
    io::adopt_orphans();
    Agent(host, std::move(controller), controller_pid, scratch).run();
  }
}

void run_agent(HostId host, pid_t controller_pid) {
  struct Remains {
    std::string scratch = io::make_scratch_directory();
    ~Remains() {
      io::end_descendants();
      io::remove_scratch_directory(scratch);
    }
  } const remains;
  serve(host, controller_pid, remains.scratch);
}

// Signals that the worker was started to ignore stay ignored.
std::vector<gateway::Ending> watch_signals() {
  std::vector<gateway::Ending> endings;
  for (const int signal : {SIGHUP, SIGINT, SIGTERM, SIGUSR1}) {
    struct sigaction action{};
    sigaction(signal, nullptr, &action);
    if (action.sa_handler == SIG_IGN) continue;
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, signal);
    pthread_sigmask(SIG_BLOCK, &only, nullptr);
    endings.push_back({io::Fd(or_throw(signalfd(-1, &only, SFD_CLOEXEC), "open a signalfd")),
                       signal == SIGTERM || signal == SIGUSR1 ? signal : 0});
  }
  return endings;
}

// The setup holds the key, so it comes in a descriptor and not in the command line.
void serve_as_worker(io::Fd listener, io::Fd setup_file, pid_t parent) {
  std::ifstream file(text("/proc/self/fd/", setup_file.get()), std::ios::binary);
  const auto setup =
      decode<control::GatewaySetup>(std::string(std::istreambuf_iterator<char>(file), {}));
  file.close();
  setup_file = {};
  or_throw(fcntl(listener.get(), F_SETFD, FD_CLOEXEC), "find the listening socket");
  std::vector<gateway::Ending> endings = watch_signals();
  if (io::Fd watch = parent == 0 ? io::Fd() : io::watch_process(parent))
    endings.push_back({std::move(watch)});
  if (parent != 0 && getppid() != parent) return;
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGCHLD, SIG_IGN);  // agents need no reaping, and `wait` returns when all have ended
  gateway::run_worker(std::move(listener), setup, std::filesystem::read_symlink("/proc/self/exe"),
                      std::move(endings));
  TEMP_FAILURE_RETRY(wait(nullptr));
  // It ends by the signal that it was sent, if any.
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
}

bool run(const std::vector<std::string>& words) {
  io::allow_many_descriptors();
  if (words.size() == 3 && words[0] == "agent") {
    run_agent(HostId{std::stoull(words[1])}, std::stoi(words[2]));
  } else if (words.size() == 1 && words[0] == "gateway") {
    block_signals();
    gateway::run_gateway(io::Fd(control::kDescriptor));
  } else if (words.size() >= 3 && words[0] == "worker") {
    serve_as_worker(io::Fd(std::stoi(words[1])), io::Fd(std::stoi(words[2])),
                    words.size() > 3 ? std::stoi(words[3]) : 0);
  } else {
    return false;
  }
  return true;
}

}  // namespace
}  // namespace monarch::host

int main(int argc, char** argv) {
  try {
    if (monarch::host::run({argv + 1, argv + argc})) return 0;
    std::fputs("monarch-host is started by the monarch library, not by hand\n", stderr);
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "monarch: the %s failed: %s\n", argv[1], error.what());
    return 1;
  }
}
