#include "monarch/io/process.h"
#include "monarch/wire/codec.h"
#include "python.h"

namespace monarch::python {
namespace {

std::uint64_t number(auto id) { return static_cast<std::uint64_t>(id); }

std::string from_text(const nb::str& text) {
  return from_bytes(nb::cast<nb::bytes>(text.attr("encode")("utf-8", "backslashreplace")));
}

void bind_addresses(nb::module_& module) {
  nb::class_<Members>(module, "Members", "One inbox on each proc of a view.")
      .def("__init__",
           [](Members* self, const nb::bytes& bytes) {
             new (self) Members(decode<Members>(from_bytes(bytes)));
           })
      .def_prop_ro("host", [](const Members& self) { return number(self.host); })
      .def_prop_ro("mesh", [](const Members& self) { return number(self.mesh); })
      .def_prop_ro("inbox", [](const Members& self) { return number(self.inbox); })
      .def_ro("view", &Members::view, nb::rv_policy::copy)
      .def("with_view", &Members::with_view)
      .def(
          "procs",
          [](Members self, bool restartable) {
            self.inbox = kRootInbox;
            self.restartable = restartable;
            return self;
          },
          "The root actors of the same procs.", "restartable"_a = false)
      .def(
          "first_host", [](const Members& self) { return Members::only(self.at(0)).gateways(); },
          "That of the first member, as a mesh of hosts.")
      .def_ro("procs_per_host", &Members::per_host, "0 for a mesh on one host.")
      .def_ro("restartable", &Members::restartable)
      .def(
          "__eq__", [](const Members& self, const Members& other) { return self == other; },
          nb::is_operator(), nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def(
          "__reduce__",
          [](const Members& self) {
            return nb::make_tuple(nb::type<Members>(), nb::make_tuple(to_bytes(encode(self))));
          },
          nb::sig("def __reduce__(self) -> tuple[object, ...]"));

  nb::class_<Port>(module, "PortAddress", "Where an answer goes.")
      .def("__init__",
           [](Port* self, const nb::bytes& bytes) {
             new (self) Port(decode<Port>(from_bytes(bytes)));
           })
      .def_prop_ro("discards",
                   [](const Port& self) { return self.call == kNoCall && !self.channel; })
      .def(
          "__reduce__",
          [](const Port& self) {
            return nb::make_tuple(nb::type<Port>(), nb::make_tuple(to_bytes(encode(self))));
          },
          nb::sig("def __reduce__(self) -> tuple[object, ...]"));
}

void bind_failure(nb::module_& module) {
  nb::enum_<Cause>(module, "Cause")
      .value("STOPPED", Cause::stopped)
      .value("ERROR", Cause::error)
      .value("UNDELIVERABLE", Cause::undeliverable)
      .value("NEVER_STARTED", Cause::never_started)
      .value("DIED", Cause::died);
  nb::class_<Failure>(module, "Failure")
      .def(
          "__init__",
          [](Failure* self, Cause cause, const nb::str& report, const nb::str& summary) {
            new (self)
                Failure{cause, from_text(report), from_text(summary), io::host_name(), getpid()};
          },
          "A failure in this process.", "cause"_a, "report"_a, "summary"_a)
      .def("reworded",
           [](Failure self, Cause cause, const nb::str& report) {
             self.cause = cause;
             self.report = from_text(report);
             self.restarting = false;
             return self;
           })
      .def_ro("cause", &Failure::cause)
      .def_prop_ro("report", [](const Failure& self) { return to_text(self.report); })
      .def_prop_ro("summary", [](const Failure& self) { return to_text(self.summary); })
      .def_prop_ro("host", [](const Failure& self) { return to_text(self.host); })
      .def_ro("pid", &Failure::pid)
      .def_ro("signal", &Failure::signal)
      .def_ro("exit_code", &Failure::exit_code)
      .def_prop_ro("last_output", [](const Failure& self) { return to_text(self.last_output); })
      .def_ro("restarting", &Failure::restarting);
}

void bind_command(nb::module_& module) {
  const auto strings = [](const std::vector<nb::bytes>& items) {
    std::vector<std::string> result(items.size());
    std::ranges::transform(items, result.begin(), from_bytes);
    return result;
  };
  nb::class_<control::Command>(module, "Command")
      .def(
          "__init__",
          [=](control::Command* self, const nb::bytes& program,
              const std::vector<nb::bytes>& arguments, const std::vector<nb::bytes>& environment,
              const nb::bytes& directory, bool is_template, std::string cpus, std::string cpu_nodes,
              std::string memory_nodes) {
            new (self)
                control::Command{from_bytes(program),
                                 strings(arguments),
                                 strings(environment),
                                 from_bytes(directory),
                                 {std::move(cpus), std::move(cpu_nodes), std::move(memory_nodes)},
                                 is_template};
          },
          "program"_a, "arguments"_a, "environment"_a, "directory"_a, "is_template"_a,
          "cpus"_a = "", "cpu_nodes"_a = "", "memory_nodes"_a = "");
  nb::class_<control::Restart>(module, "RestartPolicy")
      .def("__init__", [](control::Restart* self, std::uint32_t restarts_max, double within,
                          double backoff, bool together) {
        new (self) control::Restart{restarts_max, seconds(within), seconds(backoff), together};
      });
  nb::class_<control::OutputOptions>(module, "OutputOptions")
      .def("__init__", [](control::OutputOptions* self, bool mark_lines, std::uint32_t tail_lines,
                          const nb::bytes& directory) {
        new (self) control::OutputOptions{mark_lines, tail_lines, from_bytes(directory)};
      });
  module.def("check_proc_count", control::check_proc_count);
}

}  // namespace

void bind_wire(nb::module_& module) {
  bind_addresses(module);
  bind_failure(module);
  bind_command(module);

  module.attr("PREPARER") = kPreparerName;
  nb::class_<SpawnInfo>(module, "SpawnInfo")
      .def_ro("name", &SpawnInfo::name)
      .def_ro("type", &SpawnInfo::type)
      .def_ro("view", &SpawnInfo::view, nb::rv_policy::copy);

  nb::class_<Limits>(module, "Limits")
      .def(
          "__init__",
          [](Limits* self, const std::map<std::string, nb::handle>& settings) {
            const auto bytes = [&](const char* key) {
              return nb::cast<std::uint64_t>(settings.at(key));
            };
            const auto time = [&](const char* key) {
              return seconds(nb::cast<double>(settings.at(key)));
            };
            new (self) Limits{.message_bytes_max = bytes("codec_max_frame_length"),
                              .mailbox_bytes = bytes("mailbox_bytes"),
                              .send_queue_bytes = bytes("send_queue_bytes"),
                              .segment_pool_bytes = bytes("segment_pool_bytes"),
                              .send_timeout = time("send_timeout"),
                              .first_proc_timeout = time("host_spawn_ready_timeout"),
                              .next_proc_timeout = time("mesh_proc_spawn_max_idle"),
                              .actor_spawn_timeout = time("actor_spawn_max_idle"),
                              .stop_timeout = time("stop_actor_timeout"),
                              .cleanup_timeout = time("cleanup_timeout"),
                              .exit_timeout = time("process_exit_timeout"),
                              .preemption_grace = time("preemption_grace")};
          },
          "settings"_a);
}

}  // namespace monarch::python
