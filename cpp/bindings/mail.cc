#include "monarch/wire/codec.h"
#include "payload.h"

// What an actor receives.
namespace monarch::python {
namespace {

// Counts writes to Python's standard streams. The GIL guards it.
std::uint64_t writes = 0;

struct Mail {
  Mailbox mailbox;
  actor::Delivery delivery;
  std::uint64_t writes_before = writes;

  const Header& header() const { return delivery.message.header; }
  const std::string& route() const { return delivery.message.route; }
};

Port port_of(const Mail& mail) {
  const Header& header = mail.header();
  if (header.call != kNoCall) return {mail.delivery.from, header.call, {}, header.rank};
  Port port = decode<Route>(mail.route()).forward.value_or(Port{});
  if (port.channel) port.rank = header.rank;
  return port;
}

enum class Wait : std::uint8_t { no, briefly, until_mail };

std::optional<Mail> take(const Mailbox& mailbox, Wait wait, bool notices_only) {
  std::optional<actor::Delivery> next;
  const auto ready = [&](supervision::Node& node) {
    next = node.inboxes.take(mailbox.id, notices_only);
    return next.has_value();
  };
  const Signal signal = signal_of(mailbox.id);
  if (!ready(*mailbox.runtime->lock()) && wait != Wait::no) {
    without_gil([&] {
      if (wait == Wait::briefly) {
        mailbox.runtime->poll(signal, ready);
      } else {
        mailbox.runtime->wait(signal, {}, ready);
      }
    });
  }
  if (!next) return {};
  return Mail{mailbox, std::move(*next)};
}

}  // namespace

void bind_mail(nb::module_& module, nb::class_<Mailbox>& mailbox) {
  module.def("note_output", [] { ++writes; });

  nb::enum_<Kind>(module, "Kind")
      .value("REQUEST", Kind::request)
      .value("CANCEL", Kind::cancel)
      .value("RETURNED", Kind::returned)
      .value("SPAWN", Kind::spawn)
      .value("STOP", Kind::stop)
      .value("FAILED", Kind::failed)
      .value("HOSTS_LOST", Kind::hosts_lost)
      .value("PREEMPTED", Kind::preempted)
      .value("QUESTION", Kind::question);

  nb::class_<Mail>(module, "Mail", "One delivery. Which methods apply depends on its kind.")
      .def_prop_ro("kind", [](const Mail& self) { return self.header().kind; })
      .def_prop_ro("rank", [](const Mail& self) { return self.header().rank; })
      .def_prop_ro("inbox", [](const Mail& self) { return std::uint64_t(self.header().inbox); })
      .def_prop_ro("handler_id", [](const Mail& self) { return self.delivery.handler_id; })
      .def_prop_ro("call", [](const Mail& self) { return std::uint64_t(self.header().call); })
      .def_prop_ro(
          "is_local",
          [](const Mail& self) { return self.delivery.from == self.mailbox.runtime->self(); })
      .def(
          "request_key",
          [](const Mail& self) -> std::optional<nb::bytes> {
            if (self.header().kind != Kind::request) return {};
            return to_bytes(self.route() + encode(self.header().rank));
          },
          "Equal for requests with equal `method_and_point`. None for other mail.")
      .def("method_and_point",
           [](const Mail& self) {
             auto route = decode<Route>(self.route());
             return std::pair(route.method, Point(self.header().rank, std::move(route.view)));
           })
      .def(
          "load",
          [](Mail& self) {
            const Buffer body = std::exchange(self.delivery.message.body, {});
            const bool shared = (self.header().flags & kSharedBody) != 0;
            return unpack(shared ? Buffer::copy_of(body.view()) : body);
          },
          "Works once.", nb::sig("def load(self) -> typing.Any"))
      .def("port", port_of)
      .def(
          "reply",
          [](const Mail& self, nb::handle value, bool raised) {
            self.mailbox.runtime->lock()->inboxes.handled(self.mailbox.id, self.delivery.handler_id,
                                                          raised);
            answer(self.mailbox, port_of(self), value, raised,
                   writes == self.writes_before ? 0 : kPrinted);
          },
          "value"_a.none(), "raised"_a = false)
      .def(
          "detach",
          [](const Mail& self) {
            self.mailbox.runtime->lock()->inboxes.detach_handler(self.mailbox.id);
          },
          "Its handler runs beside later ones, until `reply` or `finish`.")
      .def("finish",
           [](const Mail& self) {
             self.mailbox.runtime->lock()->inboxes.handled(self.mailbox.id,
                                                           self.delivery.handler_id, false);
           })
      .def("question", [](const Mail& self) { return self.route(); })
      .def("failure", [](const Mail& self) { return decode<Failure>(self.route()); })
      .def("spawn_info",
           [](const Mail& self) {
             return decode<SpawnInfo>(self.header().kind == Kind::spawn
                                          ? self.route()
                                          : self.delivery.message.body.view());
           })
      .def("returned",
           [](const Mail& self) {
             const auto returned = decode<Returned>(self.route());
             return std::pair(Members::only(returned.destination), to_text(returned.reason));
           })
      .def("vacancy", [](const Mail& self) { return decode<HostLoss>(self.route()).hosts.first(); })
      .def("signal_and_grace",
           [](const Mail& self) {
             const auto notice = decode<control::Notice>(self.route());
             return std::pair(notice.signal, in_seconds(notice.grace));
           })
      .def("new_mailbox",
           [](const Mail& self) { return Mailbox{self.mailbox.runtime, self.header().inbox}; });

  mailbox
      .def("take", [](const Mailbox& self) { return take(self, Wait::until_mail, false).value(); })
      .def(
          "try_take",
          [](const Mailbox& self, bool poll, bool notices_only) {
            return take(self, poll ? Wait::briefly : Wait::no, notices_only);
          },
          "poll"_a, "notices_only"_a)
      .def("watch", [](const Mailbox& self, const Shared<Watcher>& watcher) {
        self.runtime->watch(signal_of(self.id), watcher.get);
      });
}

}  // namespace monarch::python
