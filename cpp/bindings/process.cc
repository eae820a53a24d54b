#include <sys/mman.h>

#include "monarch/wire/codec.h"
#include "python.h"

namespace monarch::python {
namespace {

using Process = Shared<Runtime>;

void bind_template(nb::module_& module) {
  module.def("await_fork_requests", [] { return io::await_empty_packets(control::kDescriptor); });
  module.def("take_fork_request", [] {
    std::vector<int> fds;
    for (io::Fd& fd : io::read_packet(control::kDescriptor).fds) fds.push_back(fd.release());
    return fds;
  });
  module.def("report_fork", [](int pid, const nb::bytes& error) {
    io::write_packet(control::kDescriptor, encode(control::Forked{pid, from_bytes(error)}));
  });
}

}  // namespace

void bind_process(nb::module_& module) {
  bind_template(module);
  // Some builds of Python, such as conda-forge's, have no os.memfd_create.
  module.def("memory_file",
             [] { return or_throw(memfd_create("monarch", MFD_CLOEXEC), "make a memory file"); });
  module.attr("CONTROL_FD") = control::kDescriptor;
  module.attr("CONTROL_VARIABLE") = control::kDescriptorVariable;
  module.def(
      "fail_exit",
      [] {
        Py_AtExit([] {
          std::fflush(nullptr);
          _exit(1);
        });
      },
      "Makes the exit status 1, however the interpreter ends.");
  module.def("hold_gil", [](double count) { std::this_thread::sleep_for(seconds(count)); });

  nb::class_<Process> type(module, "Runtime");
  bind_workers(module, type);
  bind_telemetry(module, type);
  type.def_static("start",
                  [](const nb::bytes& agent, const Limits& limits) {
                    return Process{Runtime::start(from_bytes(agent), limits)};
                  })
      .def_static("join",
                  [](int control) {
                    auto [runtime, setup] = Runtime::join(io::Fd(control));
                    return std::pair(Process{std::move(runtime)}, to_bytes(setup));
                  })
      .def("root", [](const Process& self) { return Mailbox{self.get, kRootInbox}; })
      .def("owns", [](const Process& self,
                      std::uint64_t mesh) { return self.get->lock()->owned.owns(MeshId{mesh}); })
      .def("set_limits", [](const Process& self,
                            const Limits& limits) { self.get->lock()->context.limits = limits; })
      .def(
          "stop",
          [](const Process& self, const std::string& reason, std::optional<double> failure_grace) {
            self.get->stop(reason,
                           failure_grace ? std::optional(seconds(*failure_grace)) : std::nullopt);
          },
          "reason"_a, "failure_grace"_a = nb::none())
      .def("preempt", [](const Process& self,
                         int signal) { return Ticket(self.get, self.get->preempt(signal)); })
      .def("ready_to_leave",
           [](const Process& self, bool cleans_up) { self.get->ready_to_leave(cleans_up); })
      .def("next_output",
           [](const Process& self) -> std::optional<std::pair<bool, nb::bytes>> {
             std::optional<control::Output> output;
             without_gil([&] { output = self.get->next_output(); });
             if (!output) return {};
             return std::pair(output->is_error, to_bytes(output->text));
           })
      .def("flush_output",
           [](const Process& self) { return Ticket(self.get, self.get->flush_output()); })
      .def("merge_lines", [](const Process& self, const Members& procs,
                             double window) { self.get->merge_lines(procs, seconds(window)); })
      .def("signal_procs",
           [](const Process& self, const Members& procs, int signal) {
             return Ticket(self.get, self.get->signal_procs(procs, signal));
           })
      .def("scratch_directory",
           [](const Process& self) { return to_bytes(self.get->scratch_directory()); })
      .def("crash_descriptor", [](const Process& self) { return self.get->crash_descriptor(); })
      .def("close",
           [](const Process& self, const std::string& reason) {
             without_gil([&] { self.get->close(reason); });
           })
      .def("closed", [](const Process& self) { return Ticket(self.get, self.get->closed()); })
      .def("any_abandoned",
           [](const Process& self) { return self.get->lock()->actors.any_abandoned(); });
}

}  // namespace monarch::python
