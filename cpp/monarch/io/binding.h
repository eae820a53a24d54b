#pragma once

#include <sched.h>

#include "monarch/wire/control.h"

namespace monarch::io {

/// Parses "0-3,8", or throws `Error`. The kernel's node masks have the layout of a CPU set.
cpu_set_t parse_cpu_list(const std::string& list);

/// This binds the calling thread to CPUs and memory nodes for its lifetime, so that a process
/// started meanwhile inherits the binding from its first instruction. Throws `Error` on a bad
/// binding.
class ScopedBinding {
 public:
  explicit ScopedBinding(const control::Binding& binding);
  ScopedBinding(const ScopedBinding&) = delete;
  ScopedBinding& operator=(const ScopedBinding&) = delete;
  ~ScopedBinding();

 private:
  ScopedBinding() = default;

  cpu_set_t cpus_before_{};
  bool bound_cpus_ = false;
  bool bound_memory_ = false;
};

}  // namespace monarch::io
