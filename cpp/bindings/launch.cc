#include "monarch/tls/control_channel.h"
#include "python.h"

namespace monarch::python {

void bind_launch(nb::module_& module) {
  module.def("adopt_orphans", io::adopt_orphans);
  module.def("end_descendants", [](const std::vector<pid_t>& spared) {
    io::end_descendants([&](pid_t child) { return std::ranges::count(spared, child) != 0; });
  });

  nb::enum_<tls::ControlChannel::Kind>(module, "ControlEvent")
      .value("OPENED", tls::ControlChannel::Kind::opened)
      .value("MESSAGE", tls::ControlChannel::Kind::message)
      .value("CLOSED", tls::ControlChannel::Kind::closed)
      .value("WRONG_KEY", tls::ControlChannel::Kind::wrong_key)
      .value("PEER_HAS_WRONG_KEY", tls::ControlChannel::Kind::peer_has_wrong_key)
      .value("COMPLAINT", tls::ControlChannel::Kind::complaint);
  nb::class_<tls::ControlChannel>(module, "ControlChannel")
      .def("__init__",
           [](tls::ControlChannel* self, const Key& key, double liveness_timeout) {
             new (self) tls::ControlChannel(key, seconds(liveness_timeout));
           })
      .def("listen", [](tls::ControlChannel& self,
                        int listener) { self.set_listener(io::Fd::copy_of(listener)); })
      .def("stop_listening", [](tls::ControlChannel& self) { self.set_listener({}); })
      .def("dial", [](tls::ControlChannel& self, const std::string& address,
                      double timeout) { return self.dial(address, seconds(timeout)); })
      .def("send", &tls::ControlChannel::send)
      .def("fileno", &tls::ControlChannel::fd)
      .def("take_events", [](tls::ControlChannel& self) {
        std::vector<
            std::tuple<tls::ControlChannel::Kind, tls::ControlChannel::ConnectionId, nb::str>>
            all;
        for (const auto& [kind, connection, text] : self.take_events())
          all.emplace_back(kind, connection, to_text(text));
        return all;
      });
}

}  // namespace monarch::python
