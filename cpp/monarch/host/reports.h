#pragma once

#include <sys/wait.h>

#include <array>
#include <string>

#include "monarch/base/error.h"

namespace monarch {

/// Completes "the process ..." for a status from `wait`.
inline std::string describe_exit(int status) {
  if (WIFEXITED(status)) return text("exited with status ", WEXITSTATUS(status));
  constexpr std::array kNames{"",     "HUP",  "INT",  "QUIT", "ILL",  "TRAP", "ABRT", "BUS",
                              "FPE",  "KILL", "USR1", "SEGV", "USR2", "PIPE", "ALRM", "TERM"};
  const auto signal = static_cast<std::size_t>(WTERMSIG(status));
  return signal < kNames.size() ? text("was killed by SIG", kNames.at(signal))
                                : text("was killed by signal ", signal);
}

}  // namespace monarch
