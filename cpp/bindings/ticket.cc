#include "payload.h"

namespace monarch::python {
namespace {

bool wait(const Ticket& ticket, std::optional<double> timeout) {
  bool ready = ticket.ready();
  if (!ready) without_gil([&] { ready = ticket.wait(wait_options(timeout)); });
  return ready;
}

std::tuple<bool, nb::object> outcome(const actor::Reply& reply) {
  return {reply.status == Status::value, unpack(reply.body)};
}

std::tuple<bool, nb::object> last_outcome(const Ticket& ticket) {
  const actor::Reply reply = ticket.reply();
  if (reply.printed) without_gil([&] { ticket.catch_up_on_output(); });
  return outcome(reply);
}

bool is_immutable(nb::handle value) {
  PyObject* object = value.ptr();
  return value.is_none() || PyBool_Check(object) || PyLong_CheckExact(object) ||
         PyFloat_CheckExact(object) || PyUnicode_CheckExact(object) || PyBytes_CheckExact(object);
}

// The values by rank, or the exception of the lowest rank that raised.
std::tuple<bool, nb::object> outcome_by_rank(const Ticket& ticket) {
  if (std::ranges::any_of(ticket.replies(), &actor::Reply::printed)) {
    without_gil([&] { ticket.catch_up_on_output(); });
  }
  std::vector<const actor::Reply*> replies;
  for (const actor::Reply& reply : ticket.replies()) replies.push_back(&reply);
  std::ranges::sort(replies, {}, &actor::Reply::rank);
  for (const actor::Reply* reply : replies) {
    if (reply->status == Status::raised) return outcome(*reply);
  }
  nb::list values;
  for (const actor::Reply* reply : replies) {
    if (reply->count == 1) {
      values.append(unpack(reply->body));
      continue;
    }
    // Ranks that replied alike share one value only if nobody can change it.
    nb::object value;
    for (std::uint32_t i = 0; i < reply->count; ++i) {
      if (!value || !is_immutable(value)) value = unpack(Buffer::copy_of(reply->body.view()));
      values.append(value);
    }
  }
  return {true, values};
}

}  // namespace

void bind_ticket(nb::module_& module) {
  nb::class_<Shared<Watcher>>(module, "Watcher",
                              "Readable when one of the signals given to it has fired.")
      .def("__init__",
           [](Shared<Watcher>* self) { new (self) Shared<Watcher>{std::make_shared<Watcher>()}; })
      .def("fileno", [](const Shared<Watcher>& self) { return self.get->fd(); })
      .def("take", [](const Shared<Watcher>& self) {
        std::vector<std::uint64_t> signals;
        for (const Signal signal : self.get->take()) signals.push_back(std::uint64_t(signal));
        return signals;
      });

  nb::class_<Ticket>(module, "Ticket", "What a future waits for.")
      .def("for_replies", &Ticket::for_replies)
      .def("ready", &Ticket::ready)
      .def("wait", wait, "timeout"_a.none())
      .def("poll",
           [](const Ticket& self) {
             bool ready = self.ready();
             if (!ready) without_gil([&] { ready = self.poll(); });
             return ready;
           })
      .def("watch",
           [](const Ticket& self, const Shared<Watcher>& watcher) { self.watch(watcher.get); })
      .def("explain_delay",
           [](const Ticket& self) {
             std::string state;
             without_gil([&] { state = self.explain_delay(); });
             return to_text(state);
           })
      .def("set_awaited", &Ticket::set_awaited)
      .def("cancel", &Ticket::cancel)
      .def_prop_ro("signal", [](const Ticket& self) { return std::uint64_t(self.signal()); })
      .def("answered", [](const Ticket& self) { return !self.cancelled() && !self.failure(); })
      .def("failure", &Ticket::failure, nb::rv_policy::copy)
      .def("rank",
           [](const Ticket& self) {
             const std::uint32_t rank = self.reply().rank;
             return rank == kNoRank ? std::nullopt : std::optional(rank);
           })
      .def("outcome", last_outcome, nb::sig("def outcome(self) -> tuple[bool, typing.Any]"),
           "True and the value, or False and the exception.")
      .def("outcome_by_rank", outcome_by_rank,
           nb::sig("def outcome_by_rank(self) -> tuple[bool, typing.Any]"));

  nb::class_<Shared<Channel>>(module, "Channel")
      .def("port", [](const Shared<Channel>& self) { return self.get->port(); })
      .def("next", [](const Shared<Channel>& self) { return Ticket(self.get); });
}

}  // namespace monarch::python
