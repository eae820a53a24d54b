#include "monarch/quorum/coordinator.h"
#include "monarch/sampling/mersenne_twister.h"
#include "monarch/sampling/samples.h"
#include "python.h"

namespace monarch::python {
namespace {

using namespace quorum;
using Pair = std::pair<std::uint64_t, std::uint64_t>;

// Orders cross to other processes as tuples of built-in values, which are the quickest to pickle.
using PackedOrder = std::tuple<int, ReplicaId, std::uint32_t, std::uint64_t, std::uint64_t, Step,
                               Step, std::uint32_t, std::uint32_t, bool, bool, double,
                               std::uint64_t, bool, int, nb::bytes>;

PackedOrder pack_order(const Order& order) {
  return {int(order.act), order.replica, order.index,           order.order_id,
          order.scope,    order.step,    order.until,           order.position,
          order.members,  order.digest,  order.check_each_part, order.count,
          order.task,     order.is_last, int(order.cause),      to_bytes(order.text)};
}

Order unpack_order(const PackedOrder& packed) {
  const auto& [act, replica, index, id, scope, step, until, position, members, digest,
               check_each_part, count, task, is_last, cause, text] = packed;
  return {Act(act),
          replica,
          index,
          id,
          scope,
          step,
          until,
          position,
          members,
          digest,
          check_each_part,
          count,
          task,
          is_last,
          quorum::Cause(cause),
          from_bytes(text)};
}

// Python has no `Order` or `Act` of its own. quorum/messages.h says what they mean.
void bind_orders(nb::module_& module) {
  nb::enum_<Act>(module, "Act")
      .value("START", Act::start)
      .value("EVICT", Act::evict)
      .value("DISMISS", Act::dismiss)
      .value("CLOSE", Act::close)
      .value("COMMITTED", Act::committed)
      .value("REWOUND", Act::rewound)
      .value("NOTE", Act::note)
      .value("END", Act::end)
      .value("LOAD", Act::load)
      .value("SERVE", Act::serve)
      .value("RELEASE", Act::release)
      .value("FETCH", Act::fetch)
      .value("REPLAY", Act::replay)
      .value("TRAIN", Act::train)
      .value("AUDIT", Act::audit)
      .value("ABANDON", Act::abandon)
      .value("COMMIT", Act::commit)
      .value("RETRY", Act::retry)
      .value("SKIP", Act::skip)
      .value("SAVE", Act::save)
      .value("FINISH", Act::finish);
  nb::enum_<quorum::Cause>(module, "QuorumCause")
      .value("NONE", quorum::Cause::none)
      .value("STALLED", quorum::Cause::stalled)
      .value("DIVERGED", quorum::Cause::diverged)
      .value("LINK", quorum::Cause::link)
      .value("NON_FINITE", quorum::Cause::non_finite)
      .value("CHECKPOINT", quorum::Cause::checkpoint);
  nb::class_<Order>(module, "Order")
      .def_ro("act", &Order::act)
      .def_ro("replica", &Order::replica)
      .def_ro("replica_index", &Order::index)
      .def_ro("id", &Order::order_id)
      .def_ro("scope", &Order::scope)
      .def_ro("step", &Order::step)
      .def_ro("until", &Order::until)
      .def_ro("position", &Order::position)
      .def_ro("members", &Order::members)
      .def_ro("digest", &Order::digest)
      .def_ro("check_each_part", &Order::check_each_part)
      .def_ro("total_count", &Order::count)
      .def_ro("task", &Order::task)
      .def_ro("is_last", &Order::is_last)
      .def_ro("cause", &Order::cause)
      .def_prop_ro("text", [](const Order& self) { return to_text(self.text); })
      .def_prop_ro("hold_out", [](const Order& self) { return in_seconds(self.hold_out); })
      .def("pack", pack_order)
      .def_static("unpack", unpack_order);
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
  module.def(
      "discard_mt19937",
      [](const std::vector<std::uint32_t>& words, std::size_t drawn, std::uint64_t count) {
        sampling::MersenneTwister twister{.drawn = drawn};
        if (words.size() != twister.words.size()) throw nb::value_error("it has 624 words");
        std::ranges::copy(words, twister.words.begin());
        twister.discard(count);
        return std::pair(std::vector(twister.words.begin(), twister.words.end()), twister.drawn);
      },
      "The generator's words, and how many of them have been drawn, after `count` more draws.");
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
  bind_orders(module);
  module.attr("ALL_STEPS") = kAllSteps;
  nb::class_<Coordinator>(module, "Coordinator")
      .def(
          "__init__",
          [](Coordinator* self, std::uint32_t replicas, std::uint32_t ranks,
             double progress_timeout, double startup_timeout, std::uint32_t max_restarts,
             bool skip_non_finite, bool checkpoints, Step checkpoint_every, bool on_demand,
             bool tasks_restore) {
            new (self) Coordinator({.replicas = replicas,
                                    .ranks = ranks,
                                    .progress_timeout = seconds(progress_timeout),
                                    .startup_timeout = seconds(startup_timeout),
                                    .max_restarts = max_restarts,
                                    .skip_non_finite = skip_non_finite,
                                    .checkpoints = checkpoints,
                                    .checkpoint_every = checkpoint_every,
                                    .on_demand = on_demand,
                                    .tasks_restore = tasks_restore});
          },
          "replicas"_a, "ranks"_a, "progress_timeout"_a, "startup_timeout"_a, "max_restarts"_a,
          "skip_non_finite"_a, "checkpoints"_a, "checkpoint_every"_a, "on_demand"_a,
          "tasks_restore"_a)
      .def("advance", [](Coordinator& self) { return self.advance(Clock::now()); })
      .def_prop_ro("heartbeat_interval",
                   [](const Coordinator& self) { return in_seconds(self.heartbeat_interval()); })
      .def_prop_ro("trained_steps", &Coordinator::trained_steps)
      .def("finished", &Coordinator::finished)
      .def("resize", &Coordinator::resize)
      .def("stop", &Coordinator::stop)
      .def("save_soon", &Coordinator::save_soon)
      .def("is_saving_soon", &Coordinator::is_saving_soon)
      .def("fail", &Coordinator::fail)
      .def("submit", [](Coordinator& self, std::uint64_t number, Step trained_steps,
                        bool needs_audit) { self.submit({number, trained_steps, needs_audit}); })
      .def("died", &Coordinator::died)
      .def("cannot_start", &Coordinator::cannot_start)
      .def("ready",
           [](Coordinator& self, ReplicaId id, std::uint32_t rank, Step total, Step stride,
              std::uint64_t backlog_max, const std::string& description) {
             self.ready(id, rank, {total, stride, backlog_max, description});
           })
      .def(
          "report",
          [](Coordinator& self, ReplicaId id, std::uint32_t rank, std::uint64_t order_id,
             bool failed, bool finite, const std::string& text, double count, Step step,
             const std::string& digest, double digest_took, bool is_last,
             std::optional<std::uint32_t> lost_peer) {
            const Result unless_failed = finite ? Result::done : Result::non_finite;
            self.report(id, rank,
                        {order_id, failed ? Result::failed : unless_failed, text, count, step,
                         digest, seconds(digest_took), is_last, lost_peer});
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("heartbeat",
           [](Coordinator& self, ReplicaId id, std::uint32_t rank, std::uint64_t progress,
              bool waiting, bool paused, double grace) {
             self.heartbeat(id, rank, {progress, waiting, paused, seconds(grace)}, Clock::now());
           })
      .def("saved", &Coordinator::saved)
      .def("left", &Coordinator::left)
      .def("broke", &Coordinator::broke)
      .def("returned", &Coordinator::returned);
}

}  // namespace monarch::python
