#include "monarch/telemetry/history.h"
#include "monarch/wire/codec.h"
#include "python.h"

namespace monarch::python {
namespace {

using Process = Shared<Runtime>;
using Spans = std::vector<std::pair<std::uint32_t, std::uint32_t>>;
using telemetry::Activity;

Ranges ranges_of(const Spans& spans) {
  Ranges ranges;
  for (const auto& [begin, end] : spans) ranges.add(begin, end);
  return ranges;
}

void bind_history(nb::module_& module) {
  nb::enum_<Activity>(module, "Activity")
      .value("CALL", Activity::call)
      .value("HANDLER", Activity::handler)
      .value("COLLECTIVE", Activity::collective)
      .value("TRANSFER", Activity::transfer)
      .value("STEP", Activity::step)
      .value("SPAN", Activity::span)
      .value("ENDING", Activity::ending);
  module.attr("EVENT_FORMAT") = text("<qqQQQB?B", telemetry::Event().name.size(), "s");
  module.def("keep_history", telemetry::keep_history);
  module.def(
      "record",
      [](Activity activity, const nb::bytes& name, std::uint64_t actor, std::int64_t began_ns,
         bool failed, std::uint64_t other) {
        const Instant began{Duration(began_ns)};
        telemetry::record(telemetry::Event{began, Clock::now() - began, kNoCall, InboxId{actor},
                                           other, activity, failed}
                              .named({name.c_str(), name.size()}));
      },
      "What began at `time.monotonic_ns()` has ended now.");
}

}  // namespace

void bind_telemetry(nb::module_& module, nb::class_<Process>& runtime) {
  bind_history(module);
  module.attr("CONTROLLER_MESH") = static_cast<std::uint64_t>(kControllerMesh);
  module.attr("GATEWAY_MESH") = static_cast<std::uint64_t>(kGatewayMesh);
  nb::enum_<control::Topic>(module, "Topic")
      .value("HOST", control::Topic::host)
      .value("PROCS", control::Topic::procs)
      .value("EVENTS", control::Topic::events)
      .value("OUTPUT", control::Topic::output);
  nb::class_<control::Inspect>(module, "Inspect")
      .def(
          "__init__",
          [](control::Inspect* self, control::Topic topic, std::optional<std::uint64_t> mesh,
             const Spans& ranks, std::string question, bool wants_stacks, std::uint64_t reader,
             std::uint64_t count_max) {
            new (self) control::Inspect{kNoCall,
                                        topic,
                                        mesh ? std::optional(MeshId{*mesh}) : std::nullopt,
                                        ranges_of(ranks),
                                        std::move(question),
                                        wants_stacks,
                                        reader,
                                        count_max};
          },
          "topic"_a, "mesh"_a = nb::none(), "ranks"_a = Spans(), "question"_a = "",
          "wants_stacks"_a = false, "reader"_a = 0, "count_max"_a = UINT32_MAX);
  nb::class_<control::InspectionResult>(module, "InspectionResult")
      .def_prop_ro("host",
                   [](const control::InspectionResult& self) { return index_of(self.proc.host); })
      .def_prop_ro(
          "mesh",
          [](const control::InspectionResult& self) { return std::uint64_t(self.proc.mesh); })
      .def_prop_ro("rank", [](const control::InspectionResult& self) { return self.proc.rank; })
      .def_prop_ro("outside",
                   [](const control::InspectionResult& self) { return to_text(self.outside); })
      .def_prop_ro("inside",
                   [](const control::InspectionResult& self) { return to_text(self.inside); })
      .def_prop_ro("data",
                   [](const control::InspectionResult& self) { return to_bytes(self.data); });

  runtime
      .def_static("start_inspector",
                  [](const nb::bytes& agent) {
                    return Process{Runtime::start_inspector(from_bytes(agent))};
                  })
      .def(
          "inspect",
          [](const Process& self, std::uint64_t job, std::uint32_t first, std::uint32_t end,
             const control::Inspect& request) {
            return Ticket(self.get, self.get->inspect(HostId{job}, {first, end}, request));
          },
          "Asks a run of a job's workers, or its host 0 alone.")
      .def("list_workers",
           [](const Process& self, std::uint64_t job) {
             return Ticket(self.get, self.get->list_workers(HostId{job}));
           })
      .def_static(
          "inspection_results",
          [](const Ticket& ticket) {
            std::vector<control::InspectionResult> all;
            for (const actor::Reply& reply : ticket.replies_so_far()) {
              if (reply.body.size() == 0) continue;
              auto some = decode<std::vector<control::InspectionResult>>(reply.body.view());
              std::ranges::move(some, std::back_inserter(all));
            }
            return all;
          },
          "Of the hosts that have answered by now.")
      .def("introduce_program",
           [](const Process& self, int signal) {
             return self.get->with_responder([&](InspectionResponder& responder) {
               return responder.introduce_program(signal);
             });
           })
      .def("name_thread",
           [](const Process& self, const std::string& name) {
             self.get->with_responder(
                 [&](InspectionResponder& responder) { responder.name_thread(name); });
           })
      .def("answer_question", [](const Process& self, std::uint64_t call, const std::string& text) {
        self.get->with_responder([&](InspectionResponder& responder) {
          responder.program_answered(CallId{call}, text);
        });
      });
}

}  // namespace monarch::python
