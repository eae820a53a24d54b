#include "monarch/io/binding.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>
#include <sstream>

#include "monarch/base/error.h"

namespace monarch::io {
namespace {

cpu_set_t cpus_of_nodes(const std::string& list) {
  const cpu_set_t nodes = parse_cpu_list(list);
  cpu_set_t cpus{};
  for (int node = 0; node < CPU_SETSIZE; ++node) {
    if (!CPU_ISSET(node, &nodes)) continue;
    std::string line;
    if (!(std::ifstream(text("/sys/devices/system/node/node", node, "/cpulist")) >> line)) {
      throw Error(Code::invalid_argument, "this host has no NUMA node ", node, " with CPUs");
    }
    const cpu_set_t own = parse_cpu_list(line);
    CPU_OR(&cpus, &cpus, &own);
  }
  return cpus;
}

}  // namespace

cpu_set_t parse_cpu_list(const std::string& list) {
  cpu_set_t set{};
  std::istringstream in(list);
  for (char separator = ','; separator == ',';) {
    int first = -1;
    in >> first;
    int last = first;
    const bool read = !in.fail();
    if (!(in >> separator)) separator = '\0';
    if (separator == '-') {
      if (!(in >> last)) last = -1;
      if (!(in >> separator)) separator = '\0';
    }
    if (!read || first < 0 || last < first || last >= CPU_SETSIZE ||
        (separator != ',' && separator != '\0')) {
      throw Error(Code::invalid_argument, "'", list, "' is not a list such as \"0-3,8\"");
    }
    for (int i = first; i <= last; ++i) CPU_SET(i, &set);
  }
  return set;
}

// Delegates, so that the destructor undoes the first step if the second throws.
ScopedBinding::ScopedBinding(const control::Binding& binding) : ScopedBinding() {
  if (!binding.cpus.empty() || !binding.cpu_nodes.empty()) {
    const cpu_set_t cpus =
        binding.cpus.empty() ? cpus_of_nodes(binding.cpu_nodes) : parse_cpu_list(binding.cpus);
    or_throw(sched_getaffinity(0, sizeof cpus_before_, &cpus_before_), "read the CPU affinity");
    or_throw(sched_setaffinity(0, sizeof cpus, &cpus), "bind to ",
             binding.cpus.empty() ? "nodes " + binding.cpu_nodes : "CPUs " + binding.cpus);
    bound_cpus_ = true;
  }
  if (!binding.memory_nodes.empty()) {
    const cpu_set_t nodes = parse_cpu_list(binding.memory_nodes);
    or_throw(syscall(SYS_set_mempolicy, MPOL_BIND, &nodes, CPU_SETSIZE), "bind memory to nodes ",
             binding.memory_nodes);
    bound_memory_ = true;
  }
}

ScopedBinding::~ScopedBinding() {
  if (bound_cpus_) sched_setaffinity(0, sizeof cpus_before_, &cpus_before_);
  if (bound_memory_) syscall(SYS_set_mempolicy, MPOL_DEFAULT, nullptr, 0);
}

}  // namespace monarch::io
