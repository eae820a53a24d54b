#include "monarch/elastic/coordinator.h"
#include "python.h"

namespace monarch::python {

void bind_elastic(nb::module_& module) {
  using elastic::ElasticCoordinator;
  using elastic::Instruction;
  nb::enum_<elastic::Health>(module, "Health")
      .value("UNKNOWN", elastic::Health::unknown)
      .value("STARTING", elastic::Health::starting)
      .value("UP", elastic::Health::up)
      .value("GONE", elastic::Health::gone);
  nb::enum_<elastic::Source>(module, "StateSource")
      .value("FIRST_WEIGHTS", elastic::Source::first_weights)
      .value("SNAPSHOT", elastic::Source::snapshot)
      .value("CHECKPOINT", elastic::Source::checkpoint);
  nb::enum_<elastic::Action>(module, "Action")
      .value("PROCEED", elastic::Action::proceed)
      .value("WAIT", elastic::Action::wait)
      .value("START", elastic::Action::start)
      .value("REDO", elastic::Action::redo)
      .value("CAPTURE", elastic::Action::capture)
      .value("SAVE", elastic::Action::save)
      .value("FAIL", elastic::Action::fail)
      .value("COPY", elastic::Action::copy)
      .value("DROP", elastic::Action::drop)
      .value("NOTE", elastic::Action::note);
  nb::class_<Instruction>(module, "Instruction")
      .def_ro("action", &Instruction::action)
      .def_ro("snapshot", &Instruction::snapshot)
      .def_ro("source", &Instruction::source)
      .def_ro("hosts", &Instruction::hosts)
      .def_ro("holders", &Instruction::holders)
      .def_ro("part", &Instruction::part)
      .def_ro("sender", &Instruction::from)
      .def_ro("receiver", &Instruction::to)
      .def_ro("text", &Instruction::text)
      .def_prop_ro("snapshot_due",
                   [](const Instruction& self) { return in_seconds(self.snapshot_due); });

  using Self = ElasticCoordinator;
  nb::class_<Self>(module, "ElasticCoordinator")
      .def(
          "__init__",
          [](Self* self, std::uint32_t hosts, std::uint32_t hosts_wanted,
             std::uint32_t max_restarts, bool has_checkpoints, double patience) {
            new (self) Self({hosts, hosts_wanted, max_restarts, has_checkpoints, seconds(patience)},
                            Clock::now());
          },
          "hosts"_a, "hosts_wanted"_a, "max_restarts"_a, "has_checkpoints"_a, "patience"_a)
      .def("next", [](Self& self) { return self.next(Clock::now()); })
      .def("take_background", [](Self& self) { return self.take_background(Clock::now()); })
      .def("wants_pause", &Self::wants_pause)
      .def("set_health",
           [](Self& self, elastic::HostIndex host, elastic::Health health) {
             self.set_health(host, health, Clock::now());
           })
      .def("copied",
           [](Self& self, const Instruction& copy, bool succeeded, double cost) {
             self.copied(copy.snapshot, copy.part, copy.to, succeeded, seconds(cost), Clock::now());
           })
      .def("ranks_lost",
           [](Self& self, const std::vector<elastic::Link>& bad_links) {
             self.ranks_lost(Clock::now(), bad_links);
           })
      .def("completed", &Self::completed, "has_changed"_a, "is_repeatable"_a)
      .def("forget_plans", &Self::forget_plans)
      .def("started", &Self::started)
      .def("does_not_fit", &Self::does_not_fit)
      .def("redone", &Self::redone)
      .def("captured", [](Self& self, double cost) { self.captured(seconds(cost), Clock::now()); })
      .def("capture_failed", [](Self& self) { self.capture_failed(Clock::now()); })
      .def("saved", [](Self& self, bool succeeded) { self.saved(succeeded, Clock::now()); });
}

}  // namespace monarch::python
