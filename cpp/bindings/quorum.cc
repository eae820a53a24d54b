#include <array>

#include "monarch/quorum/coordinator.h"
#include "monarch/sampling/samples.h"
#include "python.h"

namespace monarch::python {
namespace {

using namespace quorum;
using Pair = std::pair<std::uint64_t, std::uint64_t>;

// Orders cross to other processes, for which plain values are the cheapest.
nb::dict to_dict(const Order& order) {
  static constexpr std::array kActs{"start",  "evict", "dismiss", "close",   "committed", "rewound",
                                    "note",   "end",   "load",    "serve",   "release",   "fetch",
                                    "replay", "train", "audit",   "abandon", "commit",    "retry",
                                    "skip",   "save",  "finish"};
  static constexpr std::array kCauses{"",     "stalled",    "diverged",
                                      "link", "non_finite", "checkpoint"};
  static_assert(kActs.size() == std::size_t(Act::finish) + 1);
  static_assert(kCauses.size() == std::size_t(quorum::Cause::checkpoint) + 1);
  nb::dict fields;
  fields["act"] = kActs.at(std::size_t(order.act));
  fields["replica"] = order.replica;
  fields["replica_index"] = order.index;
  fields["ticket"] = order.order_id;
  fields["scope"] = order.scope;
  fields["step"] = order.step;
  fields["until"] = order.until;
  fields["position"] = order.position;
  fields["members"] = order.members;
  fields["digest"] = order.digest;
  fields["careful"] = order.check_each_part;
  fields["total_count"] = order.count;
  fields["cause"] = kCauses.at(std::size_t(order.cause));
  fields["text"] = to_text(order.text);
  return fields;
}

void bind_samples(nb::module_& module) {
  nb::class_<sampling::Batching>(module, "Batching")
      .def(nb::init<std::uint64_t, std::uint64_t, std::uint64_t>())
      .def(
          "parts",
          [](const sampling::Batching& self, Step step, std::uint32_t position,
             std::uint32_t members, std::uint32_t data_rank) {
            const sampling::Span share = self.share(step, position, members);
            std::vector<Pair> parts;
            for (const sampling::Span part : self.parts(share, data_rank))
              parts.emplace_back(part.first, part.count);
            return std::pair(share.count, parts);
          },
          "The size of the replica's share, and the first position and size of each of the rank's "
          "parts.");
  module.def("mix_seed", sampling::mix);
  module.def("shuffled",
             [](std::uint64_t first, std::size_t count, std::uint64_t size, std::uint64_t seed) {
               std::vector<std::uint64_t> samples(count);
               for (std::uint64_t& sample : samples)
                 sample = sampling::shuffled(first++, size, seed);
               return samples;
             });
}

}  // namespace

void bind_quorum(nb::module_& module) {
  bind_samples(module);
  module.attr("ALL_STEPS") = kAllSteps;
  nb::class_<Coordinator>(module, "Coordinator")
      .def(
          "__init__",
          [](Coordinator* self, std::uint32_t replicas, std::uint32_t ranks,
             double progress_timeout, double startup_timeout, std::uint32_t max_restarts,
             bool skip_non_finite, bool checkpoints, Step checkpoint_every) {
            new (self)
                Coordinator({replicas, ranks, seconds(progress_timeout), seconds(startup_timeout),
                             max_restarts, skip_non_finite, checkpoints, checkpoint_every});
          },
          "replicas"_a, "ranks"_a, "progress_timeout"_a, "startup_timeout"_a, "max_restarts"_a,
          "skip_non_finite"_a, "checkpoints"_a, "checkpoint_every"_a)
      .def("advance",
           [](Coordinator& self) {
             std::vector<nb::typed<nb::dict, nb::str, nb::any>> orders;
             for (const Order& order : self.advance(Clock::now()))
               orders.emplace_back(to_dict(order));
             return orders;
           })
      .def_prop_ro("pulse_interval",
                   [](const Coordinator& self) { return in_seconds(self.pulse_interval()); })
      .def_prop_ro("step", &Coordinator::step)
      .def("finished", &Coordinator::finished)
      .def("resize", &Coordinator::resize)
      .def("stop", &Coordinator::stop)
      .def("save_soon", &Coordinator::save_soon)
      .def("is_saving_soon", &Coordinator::is_saving_soon)
      .def("fail", &Coordinator::fail)
      .def("died", &Coordinator::died)
      .def("cannot_start", &Coordinator::cannot_start)
      .def("ready",
           [](Coordinator& self, ReplicaId id, std::uint32_t rank, Step total, Step stride,
              std::uint64_t backlog_max, const std::string& description) {
             self.ready(id, rank, {total, stride, backlog_max, description});
           })
      .def("report",
           [](Coordinator& self, ReplicaId id, std::uint32_t rank, std::uint64_t order_id,
              bool failed, bool finite, const std::string& text, double count, Step step,
              const std::string& digest, double digest_took) {
             const Result unless_failed = finite ? Result::done : Result::non_finite;
             self.report(id, rank,
                         {order_id, failed ? Result::failed : unless_failed, text, count, step,
                          digest, seconds(digest_took)});
           })
      .def("pulse",
           [](Coordinator& self, ReplicaId id, std::uint32_t rank, std::uint64_t progress,
              bool waiting, bool paused, double grace) {
             self.pulse(id, rank, {progress, waiting, paused, seconds(grace)}, Clock::now());
           })
      .def("saved", &Coordinator::saved)
      .def("left", &Coordinator::left)
      .def("broke", &Coordinator::broke)
      .def("returned", &Coordinator::returned);
}

}  // namespace monarch::python
