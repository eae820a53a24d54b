#include "monarch/wire/codec.h"
#include "python.h"

namespace monarch::python {

void bind_workers(nb::module_& module, nb::class_<Shared<Runtime>>& runtime) {
  using Process = Shared<Runtime>;

  nb::class_<Key>(module, "Key")
      .def("__init__", [](Key* self, const nb::bytes& secret, std::string fingerprint,
                          const nb::bytes& origin) {
        new (self) Key{from_bytes(secret), std::move(fingerprint), from_bytes(origin)};
      });
  nb::class_<control::GatewaySetup>(module, "GatewaySetup")
      .def(
          "__init__",
          [](control::GatewaySetup* self, std::string language, control::Command command,
             const std::optional<Key>& key) {
            new (self)
                control::GatewaySetup{std::move(language), std::move(command), key.value_or(Key{})};
          },
          "language"_a, "command"_a, "key"_a.none())
      .def("encode", [](const control::GatewaySetup& self) { return to_bytes(encode(self)); });

  runtime
      .def("reserve_hosts",
           [](const Process& self, Index count, const control::GatewaySetup& setup) {
             return self.get->with_workers([&](Workers& all) { return all.reserve(count, setup); });
           })
      .def(
          "attach_hosts",
          [](const Process& self, const Members& hosts, const nb::bytes& addresses,
             HostIndex spares, const Key& key, double liveness_timeout, double attach_timeout,
             bool refillable, const std::optional<Members>& via) {
            const control::Group group{.via = via ? index_of(via->at(0).proc.host) : 0,
                                       .addresses = from_bytes(addresses),
                                       .spares = spares,
                                       .liveness_timeout = seconds(liveness_timeout),
                                       .attach_timeout = seconds(attach_timeout),
                                       .refillable = refillable};
            self.get->with_workers([&](Workers& all) { all.attach(hosts, group, key); });
          },
          "hosts"_a, "addresses"_a, "spares"_a, "key"_a, "liveness_timeout"_a, "attach_timeout"_a,
          "refillable"_a, "via"_a.none())
      .def("keep_hosts",
           [](const Process& self, const Members& hosts) {
             self.get->lock()->context.keep_hosts_of(hosts);
           })
      .def("is_vacant", [](const Process& self,
                           HostIndex host) { return self.get->lock()->vacancies.contains(host); })
      .def("refill_host",
           [](const Process& self, HostIndex host, const nb::bytes& address) {
             self.get->with_workers([&](Workers& all) { all.refill(host, from_bytes(address)); });
           })
      .def("give_up_host",
           [](const Process& self, HostIndex host, const Failure& why) {
             self.get->with_workers([&](Workers& all) { all.give_up(Ranges::only(host), why); });
           })
      .def("meshes_on",
           [](const Process& self, const Members& hosts) {
             std::vector<std::uint64_t> ids;
             for (const supervision::OwnedId id : self.get->lock()->owned.procs_on(hosts))
               ids.push_back(std::uint64_t(id));
             return ids;
           })
      .def("end_hosts",
           [](const Process& self, const Members& hosts, bool retire, const std::string& reason) {
             return Ticket(self.get, self.get->with_workers([&](Workers& all) {
               return all.end(hosts, retire, reason);
             }));
           })
      .def("release_hosts", [](const Process& self, const Members& hosts, const Failure& why) {
        self.get->with_workers([&](Workers& all) { all.release(hosts, why); });
      });
}

}  // namespace monarch::python
