#include "monarch/tls/control_channel.h"
#include "python.h"

namespace monarch::python {

void bind_launch(nb::module_& module) {
  module.def("adopt_orphans", adopt_orphans);
  module.def("end_descendants", [](const std::vector<pid_t>& spared) {
    end_descendants([&](pid_t child) { return std::ranges::count(spared, child) != 0; });
  });

  nb::enum_<ControlChannel::Kind>(module, "News")
      .value("OPENED", ControlChannel::Kind::opened)
      .value("MESSAGE", ControlChannel::Kind::message)
      .value("CLOSED", ControlChannel::Kind::closed)
      .value("WRONG_KEY", ControlChannel::Kind::wrong_key)
      .value("COMPLAINT", ControlChannel::Kind::complaint);
  nb::class_<ControlChannel>(module, "Intercom")
      .def("__init__",
           [](ControlChannel* self, const Key& key, double liveness_timeout) {
             new (self) ControlChannel(key, seconds(liveness_timeout));
           })
      .def("open_door",
           [](ControlChannel& self, int listener) { self.set_listener(Fd::copy_of(listener)); })
      .def("close_door", [](ControlChannel& self) { self.set_listener({}); })
      .def("dial", [](ControlChannel& self, const std::string& address,
                      double timeout) { return self.dial(address, seconds(timeout)); })
      .def("send", &ControlChannel::send)
      .def("fileno", &ControlChannel::fd)
      .def("take_news", [](ControlChannel& self) {
        std::vector<std::tuple<ControlChannel::Kind, ControlChannel::ConnectionId, nb::str>> all;
        for (const auto& [kind, connection, text] : self.take_events())
          all.emplace_back(kind, connection, to_text(text));
        return all;
      });
}

}  // namespace monarch::python
