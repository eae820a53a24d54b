#include <csignal>

#include "monarch/collective/group.h"
#include "monarch/io/addresses.h"
#include "python.h"

namespace monarch::python {
namespace {

using collective::Operation;
using collective::Reduction;
using collective::Verb;
using AddressRanges = std::vector<std::pair<std::uintptr_t, std::size_t>>;

struct Group {
  std::shared_ptr<collective::Group> group;
  std::uint32_t depth = io::fork_depth();

  bool was_forked() const { return depth != io::fork_depth(); }
  collective::Group* operator->() const {
    if (!was_forked()) return group.get();
    throw Error(Code::system, "a process group cannot be used in a forked child");
  }
};

std::vector<collective::Bytes> bytes_of(const AddressRanges& spans) {
  std::vector<collective::Bytes> all;
  all.reserve(spans.size());
  for (const auto& [address, size] : spans) all.emplace_back(pointer_to<char>(address), size);
  return all;
}

// Ctrl-C ends a wait. The program's own handlers run after it, since one might start a collective.
void check_ctrl_c() {
  const nb::gil_scoped_acquire gil;
  if (PyOS_InterruptOccurred() == 0) return;
  const nb::module_ signal = nb::module_::import_("_signal");
  if (!signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler")))
    return PyErr_SetInterrupt();
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  throw nb::python_error();
}

std::optional<nb::str> run(const Group& self, Verb verb, const collective::DataType& type,
                           const AddressRanges& inputs, const AddressRanges& outputs, int root,
                           Reduction reduction, double factor, double timeout) {
  const auto operation = self->start({verb, type, bytes_of(inputs), bytes_of(outputs), root,
                                      reduction, factor, 0, seconds(timeout)},
                                     true);
  const auto interrupt = wait_options({}).interrupt != nullptr ? check_ctrl_c : nullptr;
  without_gil([&] {
    try {
      self->wait(operation, kNever, interrupt);
    } catch (const std::exception&) {
      if (!operation->done) self->abort("was interrupted in " + operation->fingerprint.describe());
      throw;
    }
  });
  if (operation->error.empty()) return {};
  return to_text(operation->error);
}

void bind_collective_values(nb::module_& module) {
  nb::enum_<Verb>(module, "Verb")
      .value("BARRIER", Verb::barrier)
      .value("BROADCAST", Verb::broadcast)
      .value("REDUCE", Verb::reduce)
      .value("ALL_REDUCE", Verb::all_reduce)
      .value("REDUCE_SCATTER", Verb::reduce_scatter)
      .value("ALL_GATHER", Verb::all_gather)
      .value("GATHER", Verb::gather)
      .value("SCATTER", Verb::scatter)
      .value("ALL_TO_ALL", Verb::all_to_all)
      .value("SEND", Verb::send)
      .value("RECEIVE", Verb::receive);
  nb::enum_<Reduction>(module, "Reduction")
      .value("SUM", Reduction::sum)
      .value("AVG", Reduction::average)
      .value("PRODUCT", Reduction::product)
      .value("MIN", Reduction::min)
      .value("MAX", Reduction::max)
      .value("BAND", Reduction::bit_and)
      .value("BOR", Reduction::bit_or)
      .value("BXOR", Reduction::bit_xor);
  module.attr("ANY_RANK") = collective::kAnyRank;
  nb::class_<collective::DataType>(module, "DataType")
      .def(nb::init<std::string_view, std::uint32_t>());
  nb::class_<Shared<Operation>>(module, "Operation")
      .def_prop_ro("id", [](const Shared<Operation>& self) { return self.get->id; })
      .def_prop_ro("done", [](const Shared<Operation>& self) { return self.get->done.load(); })
      .def_prop_ro("error",
                   [](const Shared<Operation>& self) {
                     return to_text(self.get->done ? self.get->error : "");
                   })
      .def_prop_ro("peer", [](const Shared<Operation>& self) {
        return self.get->done ? self.get->root : collective::kAnyRank;
      });
  nb::class_<bulk::Network>(module, "Network")
      .def(
          "__init__",
          [](bulk::Network* self, const std::optional<Key>& key, std::string source,
             double liveness_timeout) {
            new (self)
                bulk::Network{key.value_or(Key{}), std::move(source), seconds(liveness_timeout)};
          },
          "key"_a.none(), "source"_a, "liveness_timeout"_a);

  module.attr("HOST_ADDRESS_VARIABLE") = io::kHostAddressVariable;
  module.def("machine_identity", io::machine_identity);
  module.def("is_loopback", io::is_loopback);
  module.def("find_address", io::find_address);
  module.def("address_for", io::address_for, "peer"_a, "home"_a);
}

}  // namespace

void bind_collective(nb::module_& module) {
  bind_collective_values(module);
  using Members = std::vector<std::tuple<std::string, std::string, std::string, std::string>>;
  nb::class_<Group>(module, "Group")
      .def("__init__",
           [](Group* self, int rank, int ranks, double timeout) {
             new (self) Group{unless_forked(new collective::Group(rank, ranks, seconds(timeout)))};
           })
      .def("local_address", [](const Group& self) { return self->local_address(); })
      .def("listen", [](const Group& self, const std::string& address,
                        const bulk::Network& network) { return self->listen(address, network); })
      .def(
          "join",
          [](const Group& self, const Members& listed, const bulk::Network& network) {
            std::vector<collective::Member> members;
            for (const auto& [host, name, local, tcp] : listed)
              members.push_back({host, name, local, tcp});
            self->join(std::move(members), network);
          },
          "Each member is its host, its name, and its local and TCP addresses.")
      .def(
          "start",
          [](const Group& self, Verb verb, const collective::DataType& type,
             const AddressRanges& inputs, const AddressRanges& outputs, int root,
             Reduction reduction, double factor, std::int64_t tag, double timeout) {
            return Shared<Operation>{self->start({verb, type, bytes_of(inputs), bytes_of(outputs),
                                                  root, reduction, factor, tag, seconds(timeout)})};
          })
      .def("run", run,
           "A collective's `start` and `wait`. It returns the error, if there is one, and never "
           "while the memory is in use.")
      .def(
          "wait",
          [](const Group& self, const Shared<Operation>& operation, std::optional<double> timeout) {
            const WaitOptions options = wait_options(timeout);
            bool done = false;
            without_gil([&] {
              done = self->wait(operation.get, options.deadline,
                                options.interrupt != nullptr ? check_ctrl_c : nullptr);
            });
            return done;
          },
          "operation"_a, "timeout"_a.none())
      .def("announce_end",
           [](const Group& self, const Shared<Operation>& operation) {
             self->announce_end(operation.get);
           })
      .def("next_ended",
           [](const Group& self) {
             std::optional<std::uint64_t> id;
             without_gil([&] { id = self->next_ended(); });
             return id;
           })
      .def("set_timeout",
           [](const Group& self, double timeout) { self->set_timeout(seconds(timeout)); })
      .def("failure", [](const Group& self) { return to_text(self->failure()); })
      .def("lost_peer", [](const Group& self) { return self->lost_peer(); })
      .def("fail_if_any_died", [](const Group& self) { return self->fail_if_any_died(); })
      .def("abort", [](const Group& self,
                       const std::string& reason) { without_gil([&] { self->abort(reason); }); })
      .def("close", [](const Group& self) {
        if (!self.was_forked()) without_gil([&] { self->close(); });
      });
}

}  // namespace monarch::python
