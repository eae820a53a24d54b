#include "monarch/tls/control_channel.h"
#include "python.h"

namespace monarch::python {

void bind_launch(nb::module_& module) {
  module.def("adopt_orphans", adopt_orphans);
  module.def("end_descendants", [](const std::vector<pid_t>& spared) {
    end_descendants([&](pid_t child) { return std::ranges::count(spared, child) != 0; });
  });

  nb::enum_<Intercom::Kind>(module, "News")
      .value("OPENED", Intercom::Kind::opened)
      .value("MESSAGE", Intercom::Kind::message)
      .value("CLOSED", Intercom::Kind::closed)
      .value("WRONG_KEY", Intercom::Kind::wrong_key)
      .value("COMPLAINT", Intercom::Kind::complaint);
  nb::class_<Intercom>(module, "Intercom")
      .def("__init__",
           [](Intercom* self, const Key& key, double liveness_timeout) {
             new (self) Intercom(key, seconds(liveness_timeout));
           })
      .def("open_door", [](Intercom& self, int listener) { self.set_door(Fd::copy_of(listener)); })
      .def("close_door", [](Intercom& self) { self.set_door({}); })
      .def("dial", [](Intercom& self, const std::string& address,
                      double timeout) { return self.dial(address, seconds(timeout)); })
      .def("send", &Intercom::send)
      .def("fileno", &Intercom::fd)
      .def("take_news", [](Intercom& self) {
        std::vector<std::tuple<Intercom::Kind, Intercom::Line, nb::str>> all;
        for (const auto& [kind, line, text] : self.take_news())
          all.emplace_back(kind, line, to_text(text));
        return all;
      });
}

}  // namespace monarch::python
