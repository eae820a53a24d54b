#pragma once

#include <cstdint>
#include <string>

#include "monarch/io/black_box.h"

// The parts of the report of a proc's death.
namespace monarch::host {

std::string signal_name(int signal);
/// Completes "the process ..." for a status from `wait`.
std::string describe_exit(int status);
/// Like " during trainer.step". Empty if it was idle.
std::string describe_activity(const io::BlackBox& box);
/// The user's frames from a crash handler's text, and the last output, indented under a headline.
std::string describe_stack_and_output(const io::BlackBox& box, const std::string& last_output);

/// How many processes the kernel has killed for lack of memory: in this process's control group
/// where that is visible, and otherwise on the machine.
std::uint64_t out_of_memory_kills();

}  // namespace monarch::host
