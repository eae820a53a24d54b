#include "monarch/host/reports.h"

#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <optional>
#include <sstream>

#include "monarch/base/error.h"

namespace monarch::host {
namespace {

constexpr std::size_t kFramesMax = 10;

bool is_users_frame(const std::string& line) {
  constexpr std::array kOurs{"/monarch/actor/", "/monarch/_", "/threading.py", "/asyncio/",
                             "/selectors.py"};
  return line.starts_with("  File ") && std::ranges::none_of(kOurs, [&](const char* part) {
           return line.find(part) != std::string::npos;
         });
}

// Python's fault handler lists every thread. The one that crashed is shown if the user's code was
// running in it, and otherwise the first in which it was.
std::string users_stack(const std::string& dump) {
  std::string chosen;
  std::string frames;
  std::size_t count = 0;
  bool crashed = false;
  std::istringstream lines(dump + "\n\n");
  for (std::string line; std::getline(lines, line);) {
    crashed |= line.starts_with("Current thread");
    if (is_users_frame(line) && ++count <= kFramesMax) frames += "\n  " + line;
    if (!line.empty()) continue;
    if (!frames.empty() && (crashed || chosen.empty())) chosen = frames;
    std::tie(frames, count, crashed) = std::tuple("", 0, false);
  }
  return chosen;
}

std::optional<std::uint64_t> oom_kills_in(const std::string& path) {
  std::ifstream file(path);
  std::string name;
  for (std::uint64_t count = 0; file >> name >> count;) {
    if (name == "oom_kill") return count;
  }
  return {};
}

}  // namespace

std::string signal_name(int signal) {
  constexpr std::array kNames{"",    "HUP",  "INT",  "QUIT", "ILL",  "TRAP", "ABRT", "BUS",
                              "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE", "ALRM", "TERM"};
  const auto index = static_cast<std::size_t>(signal);
  return index < kNames.size() ? text("SIG", kNames.at(index)) : text("signal ", signal);
}

std::string describe_exit(int status) {
  return WIFEXITED(status) ? text("exited with status ", WEXITSTATUS(status))
                           : "was killed by " + signal_name(WTERMSIG(status));
}

std::string describe_activity(const io::BlackBox& box) {
  constexpr std::size_t kNamesMax = 4;
  const auto running = box.running();
  std::string out;
  for (std::size_t i = 0; i < std::min(running.size(), kNamesMax); ++i) {
    out += (i == 0 ? " during " : ", ") + running[i];
  }
  return running.size() > kNamesMax ? text(out, " and ", running.size() - kNamesMax, " more") : out;
}

std::string describe_stack_and_output(const io::BlackBox& box, const std::string& last_output) {
  std::string out = users_stack(box.crash_text());
  if (!out.empty()) out = "\n  Python stack, innermost first:" + out;
  if (!last_output.empty()) out += "\n  last output:";
  std::istringstream lines(last_output);
  for (std::string line; std::getline(lines, line);) out += "\n    " + line;
  return out;
}

std::uint64_t out_of_memory_kills() {
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (!line.starts_with("0::")) continue;
    if (const auto count = oom_kills_in(text("/sys/fs/cgroup", line.substr(3), "/memory.events"))) {
      return *count;
    }
  }
  return oom_kills_in("/proc/vmstat").value_or(0);
}

}  // namespace monarch::host
