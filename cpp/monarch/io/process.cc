#include "monarch/io/process.h"

#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <climits>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <random>

#include "monarch/base/error.h"

namespace monarch::io {
namespace {

namespace fs = std::filesystem;

std::vector<char*> pointers(const std::vector<std::string>& strings) {
  std::vector<char*> result;
  result.reserve(strings.size() + 1);
  for (const auto& string : strings) result.push_back(const_cast<char*>(string.c_str()));
  result.push_back(nullptr);
  return result;
}

std::vector<int> numbered_entries(const char* directory) {
  std::vector<int> numbers;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(directory, ignored)) {
    const std::string name = entry.path().filename();
    if (std::isdigit(static_cast<unsigned char>(name[0])) != 0) numbers.push_back(std::stoi(name));
  }
  return numbers;
}

// Reads every process's parent: /proc/self/task/*/children is optional and may skip entries.
std::vector<pid_t> child_processes() {
  std::vector<pid_t> children;
  const pid_t self = getpid();
  for (const pid_t pid : numbered_entries("/proc")) {
    const Fd file(open(text("/proc/", pid, "/stat").c_str(), O_RDONLY | O_CLOEXEC));
    std::array<char, 256> line{};
    if (read(file.get(), line.data(), line.size() - 1) <= 0) continue;
    // The line reads "pid (name) state parent ...", and the name may hold anything.
    const std::size_t name_end = std::string_view(line.data()).rfind(") ");
    if (name_end == std::string_view::npos) continue;
    if (std::strtol(&line.at(name_end + 3), nullptr, 10) == self) children.push_back(pid);
  }
  return children;
}

// Once its clients are dead it unlinks their semaphores and shared memory, and exits.
bool is_pythons_resource_tracker(pid_t pid) {
  std::string command;
  std::getline(std::ifstream(text("/proc/", pid, "/cmdline")), command, '\n');
  return command.find("from multiprocessing.resource_tracker import") != std::string::npos;
}

struct Forks {
  std::atomic<std::uint32_t> count = 0;
  std::atomic<std::uint32_t> depth = 0;
};

Forks& forks() {
  static Forks counters;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { ++counters.count; }, nullptr, [] { ++counters.depth; });
  return counters;
}

}  // namespace

pid_t start_process(const control::Command& command, const Fd& control, const Fd& out,
                    const Fd& err) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  if (out) posix_spawn_file_actions_adddup2(&actions, out.get(), STDOUT_FILENO);
  if (err) posix_spawn_file_actions_adddup2(&actions, err.get(), STDERR_FILENO);
  posix_spawn_file_actions_adddup2(&actions, control.get(), control::kDescriptor);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  for (const int fd : numbered_entries("/proc/self/fd")) {
    if (fd > control::kDescriptor && fcntl(fd, F_GETFD) == 0) {
      posix_spawn_file_actions_addclose(&actions, fd);
    }
  }
  if (!command.directory.empty()) {
    posix_spawn_file_actions_addchdir_np(&actions, command.directory.c_str());
  }

  sigset_t signals;
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  auto environment = command.environment;
  environment.push_back(text(control::kDescriptorVariable, "=", control::kDescriptor));
  pid_t pid = 0;
  const int error = posix_spawnp(&pid, command.program.c_str(), &actions, &attributes,
                                 pointers(command.arguments).data(), pointers(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0 && !command.directory.empty()) {
    or_throw(access(command.directory.c_str(), X_OK), "enter the directory ", command.directory);
  }
  errno = error;
  return or_throw(error == 0 ? pid : -1, "run ", command.program);
}

void reap(pid_t child) { TEMP_FAILURE_RETRY(waitpid(child, nullptr, 0)); }

void await_stopped(pid_t child) {
  for (int tries = 0; tries < 1000; ++tries, usleep(1000)) {
    siginfo_t state{};
    waitid(P_PID, child, &state, WSTOPPED | WEXITED | WNOWAIT | WNOHANG);
    if (state.si_pid != 0) return;
  }
}

void adopt_orphans() { or_throw(prctl(PR_SET_CHILD_SUBREAPER, 1), "become a subreaper"); }

void end_descendants(const std::function<bool(pid_t)>& spare) {
  const Instant trackers_due = Clock::now() + std::chrono::milliseconds(500);
  // Each round's deaths hand the next generation to us.
  for (;;) {
    auto children = child_processes();
    std::erase_if(children, spare);
    const bool waiting =
        Clock::now() < trackers_due && std::erase_if(children, is_pythons_resource_tracker) != 0;
    std::erase_if(children, [](pid_t child) { return kill(child, SIGKILL) != 0; });
    for (const pid_t child : children) reap(child);
    if (!children.empty()) continue;
    if (!waiting) return;
    usleep(2000);
  }
}

std::string make_scratch_directory() {
  std::error_code error;
  std::string path = fs::temp_directory_path(error) / "monarch-XXXXXX";
  return !error && mkdtemp(path.data()) != nullptr ? path : "";
}

void remove_scratch_directory(const std::string& path) {
  std::error_code ignored;
  if (!path.empty()) fs::remove_all(path, ignored);
}

Fd watch_process(pid_t pid) { return Fd(static_cast<int>(syscall(SYS_pidfd_open, pid, 0))); }

void allow_many_descriptors() {
  // Some systems set a hard limit of a billion, and some programs close every descriptor up to it.
  constexpr rlim_t kEnough = 65536;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = std::max(limit.rlim_cur, std::min(limit.rlim_max, kEnough));
  setrlimit(RLIMIT_NOFILE, &limit);
}

void fill_standard_descriptors() {
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) == -1) open("/dev/null", O_RDWR);
  }
}

std::uint32_t fork_count() { return forks().count.load(std::memory_order_relaxed); }

std::uint32_t fork_depth() { return forks().depth.load(std::memory_order_relaxed); }

std::uint64_t random_number() {
  std::random_device device;
  return std::uniform_int_distribution<std::uint64_t>()(device);
}

std::size_t heap_bytes() {
#if __GLIBC_PREREQ(2, 33)
  const struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
#else
  return 0;
#endif
}

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::vector<std::string> environment_variables() {
  std::vector<std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) variables.emplace_back(*entry);
  return variables;
}

}  // namespace monarch::io
