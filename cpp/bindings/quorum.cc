#include "monarch/quorum/dispatcher.h"
#include "monarch/quorum/relay.h"
#include "monarch/sampling/mersenne_twister.h"
#include "monarch/sampling/samples.h"
#include "monarch/wire/codec.h"
#include "python.h"

namespace monarch::python {
namespace {

using namespace quorum;
using Pair = std::pair<std::uint64_t, std::uint64_t>;

template <class T>
T decode_bytes(const nb::bytes& bytes) {
  return decode<T>({bytes.c_str(), bytes.size()});
}

// The replica, the parcel's number and orders, its abandoned scope, and whether it brings the task.
using ParcelFields = std::tuple<ReplicaId, std::uint64_t, nb::bytes, std::uint64_t, bool>;

std::vector<ParcelFields> fields_of(const std::vector<Parcel>& parcels) {
  std::vector<ParcelFields> fields;
  fields.reserve(parcels.size());
  for (const Parcel& each : parcels) {
    fields.emplace_back(each.replica, each.number, to_bytes(each.orders), each.abandoned_scope,
                        each.brings_task);
  }
  return fields;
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
      .def_static("decode", decode_bytes<std::vector<Order>>, "The orders of a parcel.");
}

// Each of these gives the bytes of a `Feedback` from one rank.
void bind_feedback(nb::module_& module) {
  module.def(
      "encode_report",
      [](ReplicaId id, std::uint32_t rank, std::uint64_t order_id, bool failed, bool finite,
         const std::string& text, double count, Step step, const std::string& digest,
         double digest_took, bool is_last, std::optional<std::uint32_t> lost_peer,
         const nb::bytes& records) {
        const Result unless_failed = finite ? Result::done : Result::non_finite;
        Feedback feedback;
        feedback.reports.push_back(
            {id,
             {order_id, failed ? Result::failed : unless_failed, text, count, step, digest,
              seconds(digest_took), is_last, lost_peer, from_bytes(records), rank}});
        return to_bytes(encode(feedback));
      },
      "replica_id"_a, "rank"_a, "order_id"_a, "failed"_a, "finite"_a, "text"_a, "count"_a, "step"_a,
      "digest"_a, "digest_took"_a, "is_last"_a, "lost_peer"_a.none(), "records"_a);
  module.def(
      "encode_heartbeat",
      [](ReplicaId id, std::uint32_t rank, std::uint64_t progress, bool waiting, bool paused,
         double grace, std::uint64_t parcels, std::uint64_t written) {
        const Heartbeat heartbeat{progress, waiting, paused, seconds(grace), parcels, written};
        return to_bytes(encode(Feedback{.beats = {{id, rank, heartbeat}}}));
      },
      "replica_id"_a, "rank"_a, "progress"_a, "waiting"_a, "paused"_a, "grace"_a, "parcels"_a,
      "written"_a);
}

double seconds_until(Instant due) { return std::max(in_seconds(due - Clock::now()), 0.0); }

void bind_dispatcher(nb::module_& module) {
  using Output = Dispatcher::Output;
  module.attr("DIRECT") = kDirect;
  nb::class_<Output>(module, "Dispatch")
      .def_ro("orders", &Output::orders)
      .def_ro("names_a_new_task", &Output::names_a_new_task)
      .def_ro("silent_relays", &Output::silent_relays)
      .def("direct_parcels", [](Output& self) { return fields_of(self.parcels[kDirect]); })
      .def(
          "relayed_parcels",
          [](const Output& self) {
            std::vector<std::tuple<RelayId, nb::bytes, bool>> messages;
            for (const auto& [relay, parcels] : self.parcels) {
              if (relay == kDirect) continue;
              messages.emplace_back(relay, to_bytes(encode(parcels)),
                                    std::ranges::any_of(parcels, &Parcel::brings_task));
            }
            return messages;
          },
          "Each relay, its encoded parcels, and whether any brings the task.")
      .def(
          "commit",
          [](const Output& self)
              -> std::optional<std::tuple<Step, std::vector<std::uint32_t>, nb::bytes>> {
            if (!self.commit) return {};
            return std::tuple(self.commit->until, self.commit->members,
                              to_bytes(self.commit->records));
          },
          "The step that has been reached, the members' indices and their records.");
  nb::class_<Dispatcher>(module, "Dispatcher")
      .def(nb::init<Coordinator&>(), nb::keep_alive<1, 2>())
      .def_prop_ro("heartbeat_interval",
                   [](Dispatcher& self) {
                     return in_seconds(self.coordinator().policy().heartbeat_interval());
                   })
      .def_prop_ro(
          "relay_interval",
          [](Dispatcher& self) { return in_seconds(self.coordinator().policy().relay_interval()); })
      .def(
          "advance",
          [](Dispatcher& self) -> std::optional<Output> {
            const Instant now = Clock::now();
            Output output = self.dispatch(self.coordinator().advance(now), now);
            if (output.is_empty()) return {};
            return output;
          },
          "Advances the coordinator, and returns what is to be done, if anything.")
      .def("receive",
           [](Dispatcher& self, const nb::bytes& feedback) {
             self.receive(decode_bytes<Feedback>(feedback), Clock::now());
           })
      .def("route",
           [](Dispatcher& self, ReplicaId id, RelayId relay) {
             return Output{.parcels = {{relay, self.route(id, relay)}}};
           })
      .def("forget", &Dispatcher::forget)
      .def("open_relay", &Dispatcher::open_relay)
      .def("close_relay", &Dispatcher::close_relay);
}

void bind_relay(nb::module_& module) {
  nb::class_<Relay>(module, "Relay")
      .def(
          "__init__",
          [](Relay* self, RelayId id, std::uint32_t ranks, double heartbeat_interval,
             double relay_interval) {
            new (self) Relay(id, ranks, seconds(heartbeat_interval), seconds(relay_interval));
          },
          "relay_id"_a, "ranks"_a, "heartbeat_interval"_a, "relay_interval"_a)
      .def("attach", &Relay::attach)
      .def("detach", &Relay::detach)
      .def(
          "expect",
          [](Relay& self, const nb::bytes& encoded) {
            const auto parcels = decode_bytes<std::vector<Parcel>>(encoded);
            for (const Parcel& parcel : parcels) self.expect(parcel);
            return fields_of(parcels);
          },
          "Notes the encoded parcels, and returns them.")
      .def("receive",
           [](Relay& self, const nb::bytes& feedback) {
             self.receive(decode_bytes<Feedback>(feedback), Clock::now());
           })
      .def("flush",
           [](Relay& self) -> std::optional<nb::bytes> {
             const std::optional<Feedback> feedback = self.flush(Clock::now());
             if (!feedback) return {};
             return to_bytes(encode(*feedback));
           })
      .def("seconds_until_due", [](const Relay& self) { return seconds_until(self.due()); });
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
      .def("seconds_until_due", [](const Coordinator& self) { return seconds_until(self.due()); })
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
      .def("saved", &Coordinator::saved)
      .def("left", &Coordinator::left)
      .def("broke", &Coordinator::broke)
      .def("returned", &Coordinator::returned);
  bind_feedback(module);
  bind_dispatcher(module);
  bind_relay(module);
}

}  // namespace monarch::python
