#include "python.h"
#include "monarch/wire/codec.h"

namespace monarch::python {
namespace {

using Process = Shared<Runtime>;

void bind_template(nb::module_& module) {
  module.def("await_fork_requests", [] { return await_descriptors(control::kDescriptor); });
  module.def("take_fork_request", [] { return read_descriptor(control::kDescriptor).release(); });
  module.def("report_fork", [](int pid, const nb::bytes& error) {
    write_packet(control::kDescriptor, encode(control::Forked{pid, from_bytes(error)}));
  });
}

}  // namespace

void bind_process(nb::module_& module) {
  bind_template(module);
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

  nb::class_<Process>(module, "Runtime")
      .def_static("start",
                  [](const nb::bytes& agent, const Limits& limits) {
                    return Process{Runtime::start(from_bytes(agent), limits)};
                  })
      .def_static("join",
                  [](int control) {
                    auto [runtime, setup] = Runtime::join(Fd(control));
                    return std::pair(Process{std::move(runtime)}, to_bytes(setup));
                  })
      .def("root", [](const Process& self) { return Mailbox{self.get, kRootInbox}; })
      .def("set_limits",
           [](const Process& self, const Limits& limits) { self.get->lock()->around.limits = limits; })
      .def("stop",
           [](const Process& self, const std::string& reason) {
             self.get->lock()->stop_proc(reason);
           })
      .def("close",
           [](const Process& self, const std::string& reason) {
             without_gil([&] { self.get->close(reason); });
           })
      .def("closed", [](const Process& self) { return Ticket(self.get, self.get->closed()); })
      .def("any_abandoned",
           [](const Process& self) { return self.get->lock()->actors.any_abandoned(); });
}

}  // namespace monarch::python
