#include "monarch/wire/codec.h"
#include "payload.h"

// What an actor sends, spawns and stops.
namespace monarch::python {
namespace {

// One endpoint of one view.
struct Target {
  std::shared_ptr<const Members> members;
  std::string route;
};

bool on_event_loop() {
  const nb::handle asyncio = PyDict_GetItemString(PyImport_GetModuleDict(), "asyncio");
  return asyncio && !asyncio.attr("_get_running_loop")().is_none();
}

// Sends at once if flow control allows. If not, an event loop must not be held up.
template <class Send>
void send_or_wait(const Mailbox& from, const actor::Recipients& recipients, const Message& message,
                  Send send) {
  if (const auto node = from.runtime->lock(); node->outbox.has_room(recipients, message)) {
    return send(*node);
  }
  if (on_event_loop()) {
    throw Error(Code::mailbox_full,
                "the receiver's mailbox and this process's send queue are full: await earlier "
                "calls before sending more, or raise send_queue_bytes");
  }
  without_gil(
      [&] { from.runtime->when_room(recipients, message, wait_options({}).interrupt, send); });
}

std::optional<Ticket> request(const Mailbox& from, const Target& target, nb::handle arguments,
                              bool choose, bool wants_reply) {
  const Message message{.header = {.flags = kReturnable, .sender = from.id},
                        .route = target.route,
                        .body = pack(*from.runtime, arguments)};
  const actor::Recipients recipients = choose ? from.runtime->lock()->outbox.pick(target.members)
                                              : actor::Recipients::all(target.members);
  std::optional<Ticket> ticket;
  send_or_wait(from, recipients, message, [&](supervision::Node& node) {
    if (wants_reply) {
      ticket.emplace(from.runtime, node.outbox.call(recipients, message));
    } else {
      node.outbox.post(recipients, message);
    }
  });
  return ticket;
}

void bind_messaging(nb::class_<Mailbox>& type) {
  type.def("call",
           [](const Mailbox& self, const Target& target, nb::handle arguments, bool choose) {
             return request(self, target, arguments, choose, true).value();
           })
      .def("post", [](const Mailbox& self, const Target& target, nb::handle arguments,
                      bool choose) { request(self, target, arguments, choose, false); })
      .def(
          "answer",
          [](const Mailbox& self, const Port& port, nb::handle value, bool raised,
             bool returnable) { answer(self, port, value, raised, returnable ? kReturnable : 0); },
          "port"_a, "value"_a.none(), "raised"_a, "returnable"_a)
      .def("probe",
           [](const Mailbox& self, const Members& members) {
             const auto recipients = actor::Recipients::all(std::make_shared<Members>(members));
             return Ticket(self.runtime, self.runtime->lock()->outbox.call(
                                             recipients, {.header = {.kind = Kind::probe}}));
           })
      .def("open_channel", [](const Mailbox& self, bool once) {
        return Shared<Channel>{std::make_shared<Channel>(self.runtime, once)};
      });
}

void bind_supervision(nb::class_<Mailbox>& type) {
  type.def("spawn_procs",
           [](const Mailbox& self, std::string name, const Members& hosts, const Extent& extent,
              std::vector<control::Command> commands, const nb::bytes& setup,
              const control::Restart& restart, const control::OutputOptions& output) {
             return self.runtime->spawn_procs(self.id, hosts, extent,
                                              {.name = std::move(name),
                                               .commands = std::move(commands),
                                               .setup = from_bytes(setup),
                                               .restart = restart,
                                               .output = output});
           })
      .def("spawn_actors",
           [](const Mailbox& self, std::string name, std::string type, Members procs,
              nb::handle constructor) {
             const Buffer body = pack(*self.runtime, constructor);
             procs.inbox = self.runtime->lock()->owned.spawn_actors(self.id, std::move(name),
                                                                    std::move(type), procs, body);
             return procs;
           })
      .def("stop_mesh",
           [](const Mailbox& self, const Members& mesh, const std::string& reason) {
             const auto node = self.runtime->lock();
             return Ticket(self.runtime, node->owned.stop({supervision::owned_id(mesh)},
                                                          node->stop_request(reason)));
           })
      .def("stop_owned",
           [](const Mailbox& self) {
             return Ticket(self.runtime, self.runtime->lock()->actors.stop_owned(self.id));
           })
      .def("stop",
           [](const Mailbox& self, const std::string& reason) {
             const auto node = self.runtime->lock();
             node->actors.stop(self.id, node->stop_request(reason));
           })
      .def("fail", [](const Mailbox& self,
                      const Failure& why) { self.runtime->lock()->actors.fail(self.id, why); })
      .def("begin_cleanup",
           [](const Mailbox& self) { self.runtime->lock()->actors.begin_cleanup(self.id); })
      .def("finish", [](const Mailbox& self) { self.runtime->lock()->finish_actor(self.id); });
}

}  // namespace

void answer(const Mailbox& from, const Port& port, nb::handle value, bool raised,
            std::uint16_t flags) {
  if (port.call == kNoCall && !port.channel) return;
  const Status status = raised ? Status::raised : Status::value;
  Buffer body = pack(*from.runtime, value);
  if (!port.channel)
    return from.runtime->lock()->outbox.reply(from.id, port, status, std::move(body), flags);
  const Message message{
      .header = {.status = status, .flags = flags, .rank = port.rank, .sender = from.id},
      .body = std::move(body)};
  const auto recipients =
      actor::Recipients::all(std::make_shared<Members>(Members::only({port.proc, *port.channel})));
  send_or_wait(from, recipients, message,
               [&](supervision::Node& node) { node.outbox.post(recipients, message); });
}

void bind_mailbox(nb::module_& module) {
  nb::class_<Target>(module, "Target")
      .def(
          "__init__",
          [](Target* self, const Members& members, std::string method,
             std::optional<Port> forward) {
            new (self) Target{std::make_shared<Members>(members),
                              encode(Route{std::move(method), members.view.extent(), forward})};
          },
          "members"_a, "method"_a, "forward"_a = nb::none());

  nb::class_<Mailbox> type(module, "Mailbox", "An actor's inbox, and its identity as a sender.");
  type.def_prop_ro("address", [](const Mailbox& self) {
    return Members::only({self.runtime->self(), self.id});
  });
  bind_mail(module, type);
  bind_messaging(type);
  bind_supervision(type);
}

}  // namespace monarch::python
