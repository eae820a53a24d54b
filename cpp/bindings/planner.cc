#include "monarch/planner/batch_partition.h"
#include "monarch/planner/schedule.h"
#include "monarch/planner/search.h"
#include "monarch/planner/stragglers.h"
#include "monarch/planner/tables.h"
#include "python.h"

namespace monarch::python {
namespace {

using Count = std::optional<std::uint32_t>;
using Flag = std::optional<bool>;

void bind_problem(nb::module_& module) {
  using namespace planner;
  nb::class_<Device>(module, "Device")
      .def(nb::init<std::uint32_t, double, double, double, double, bool>());
  nb::class_<Interconnect>(module, "Interconnect").def(nb::init<double, double>());
  nb::class_<Cluster>(module, "Cluster")
      .def(nb::init<std::vector<Device>, Interconnect, Interconnect, decltype(Cluster::links),
                    double>());
  nb::class_<Pass>(module, "Pass")
      .def(nb::init<double, double, double, double, double, double, double, double>());
  nb::enum_<Recompute>(module, "Recompute")
      .value("none", Recompute::none)
      .value("selective", Recompute::selective)
      .value("all", Recompute::all);
  nb::class_<Block>(module, "BlockProfile")
      .def(nb::init<Pass, Pass, double, double, double, double, double, double, bool, Pass, double,
                    double, double>());
  nb::enum_<Storage>(module, "Storage")
      .value("block", Storage::block)
      .value("stage", Storage::stage)
      .value("whole", Storage::whole)
      .value("table", Storage::table);
  nb::class_<Weight>(module, "Weight")
      .def(nb::init<Storage, std::vector<std::uint32_t>, double, bool, double, double, double, bool,
                    bool>());
  nb::class_<Profile>(module, "Profile").def(nb::init<std::vector<Block>, std::vector<Weight>>());
  nb::class_<Constraints>(module, "Constraints")
      .def(nb::init<Count, Count, Count, Count, Count, Count, Count, Count,
                    std::optional<Recompute>, Flag>());
  nb::class_<Problem>(module, "Problem")
      .def(nb::init<Cluster, decltype(Problem::profiles), std::uint32_t, std::uint32_t, Constraints,
                    std::uint32_t>());
}

void bind_search(nb::module_& module) {
  using namespace planner;
  using Figures = std::map<std::string, double>;
  nb::class_<StageCost>(module, "StageCost")
      .def_ro("blocks", &StageCost::blocks)
      .def_prop_ro("choices",
                   [](const StageCost& self) {
                     std::vector<std::pair<Recompute, bool>> choices;
                     choices.reserve(self.choices.size());
                     for (const Choice each : self.choices)
                       choices.emplace_back(each.recompute, each.reshard);
                     return choices;
                   })
      .def_prop_ro("seconds", [](const StageCost& self) { return self.seconds.total(); })
      .def_prop_ro("memory", [](const StageCost& self) {
        return Figures{{"weights", self.memory.weights},
                       {"optimizer", self.memory.optimizer},
                       {"gradients", self.memory.gradients},
                       {"activations", self.memory.activations}};
      });
  nb::class_<Candidate>(module, "Candidate")
      .def_prop_ro("grid",
                   [](const Candidate& self) {
                     const Grid grid = self.grid;
                     return std::tuple(grid.data, grid.shard, grid.tensor, grid.pipeline,
                                       grid.expert, grid.context);
                   })
      .def_ro("micro_batches", &Candidate::micro_batches)
      .def_ro("interleave", &Candidate::interleave)
      .def_ro("rows", &Candidate::rows)
      .def_ro("stages", &Candidate::stages)
      .def_ro("sent_bytes", &Candidate::sent_bytes)
      .def("fits", &Candidate::fits)
      .def_prop_ro("seconds", [](const Candidate& self) {
        const Seconds& time = self.seconds;
        return Figures{
            {"compute", time.compute}, {"recompute", time.recompute}, {"tensor", time.tensor},
            {"shard", time.shard},     {"data", time.data},           {"pipeline", time.pipeline},
            {"update", time.update},   {"expert", time.expert},       {"context", time.context}};
      });
  module.def("search", [](const Problem& problem) {
    std::vector<Candidate> found;
    without_gil([&] { found = search(problem); });
    return found;
  });
  module.def("why_not", why_not);
  module.def("what_is_missing", what_is_missing);
  module.def("in_units", in_units);
  module.def("place_tables", place_tables);
  module.def("partition_batch", partition_batch);
  nb::class_<StragglerWatch>(module, "StragglerWatch")
      .def(nb::init<>())
      .def("observe", &StragglerWatch::observe);
}

void bind_schedule(nb::module_& module) {
  using namespace planner;
  nb::class_<Action>(module, "PipelineAction")
      .def_ro("is_forward", &Action::is_forward)
      .def_ro("chunk", &Action::chunk)
      .def_ro("micro_batch", &Action::micro_batch);
  nb::class_<Pipeline>(module, "Pipeline")
      .def(nb::init<std::uint32_t, std::uint32_t, std::uint32_t>(), "stages"_a, "chunks"_a,
           "micro_batches"_a)
      .def("schedule", schedule)
      .def("timeline", timeline);
}

}  // namespace

void bind_planner(nb::module_& module) {
  bind_problem(module);
  bind_search(module);
  bind_schedule(module);
}

}  // namespace monarch::python
