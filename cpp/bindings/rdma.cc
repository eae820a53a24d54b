#include <cstring>

#include "monarch/rdma/service.h"
#include "python.h"

namespace monarch::python {
namespace {

using Service = Shared<rdma::Service>;
using Gpu = std::tuple<bool, int, std::uintptr_t>;  // whether it is AMD's, its index, a stream

device::Span span_of(std::uintptr_t address, std::size_t size, const std::optional<Gpu>& gpu) {
  device::Span span{pointer_to<char>(address), size, {}};
  if (!gpu) return span;
  const auto [is_hip, index, stream] = *gpu;
  span.gpu = {is_hip ? device::Vendor::hip : device::Vendor::cuda, index, stream};
  return span;
}

using Words = std::vector<std::uintptr_t>;

std::vector<rdma::Guard> guards_at(const Words& addresses) {
  std::vector<rdma::Guard> guards;
  for (const std::uintptr_t address : addresses) {
    const auto* word = pointer_to<std::uintptr_t>(address);
    guards.push_back({word, *word});
  }
  return guards;
}

void bind_rdma_values(nb::module_& module) {
  nb::class_<device::Span>(module, "Span",
                           "Memory on the CPU or on a GPU, which it does not keep alive.")
      .def(
          "__init__",
          [](device::Span* self, std::uintptr_t address, std::size_t size,
             const std::optional<Gpu>& gpu) {
            new (self) device::Span(span_of(address, size, gpu));
          },
          "address"_a, "size"_a, "gpu"_a.none())
      .def("first", [](const device::Span& self,
                       std::size_t size) { return self.part(0, std::min(size, self.size)); })
      .def_ro("size", &device::Span::size);
  module.def(
      "address_of",
      [](nb::handle view) {
        return reinterpret_cast<std::uintptr_t>(
            PyMemoryView_Check(view.ptr()) ? PyMemoryView_GET_BUFFER(view.ptr())->buf : nullptr);
      },
      nb::sig("def address_of(view: memoryview, /) -> int"));

  nb::class_<rdma::Handle>(module, "RdmaHandle")
      .def("__init__",
           [](rdma::Handle* self, const nb::bytes& bytes) {
             new (self) rdma::Handle(decode<rdma::Handle>(from_bytes(bytes)));
           })
      .def("encode", [](const rdma::Handle& self) { return to_bytes(encode(self)); })
      .def_ro("size", &rdma::Handle::size)
      .def_ro("writable", &rdma::Handle::writable)
      .def_prop_ro("owner", [](const rdma::Handle& self) {
        return Members::only({self.owner, kRootInbox});
      });

  nb::class_<rdma::Settings>(module, "RdmaSettings")
      .def(
          "__init__",
          [](rdma::Settings* self, const Key& key, std::string data_address,
             std::string host_address, double liveness_timeout, bool uses_device, bool forces_ucx,
             bool allows_fallback) {
            using Fabrics = rdma::UcxLink::Fabrics;
            new (self) rdma::Settings{
                key, std::move(data_address), std::move(host_address), seconds(liveness_timeout),
                {},  allows_fallback};
            if (uses_device || forces_ucx) self->ucx = forces_ucx ? Fabrics::any : Fabrics::rdma;
          },
          "key"_a, "data_address"_a, "host_address"_a, "liveness_timeout"_a, "uses_device"_a,
          "forces_ucx"_a, "allows_fallback"_a);

  nb::enum_<rdma::Route>(module, "RdmaRoute")
      .value("copy", rdma::Route::copy)
      .value("process_vm", rdma::Route::process_vm)
      .value("gpu_ipc", rdma::Route::gpu_ipc)
      .value("shared_memory", rdma::Route::shared_memory)
      .value("ucx", rdma::Route::ucx)
      .value("tls", rdma::Route::tls)
      .value("relay", rdma::Route::relay);
  nb::class_<rdma::TransferStats>(module, "RdmaTransferStats")
      .def_ro("route", &rdma::TransferStats::route)
      .def_ro("path", &rdma::TransferStats::path)
      .def_ro("writes", &rdma::TransferStats::writes)
      .def_ro("bytes", &rdma::TransferStats::bytes)
      .def_prop_ro("seconds",
                   [](const rdma::TransferStats& self) { return in_seconds(self.time); });
}

// In steps, which glibc copies about a tenth faster than runs of some MiB.
void copy_runs(const std::vector<std::tuple<std::uintptr_t, std::uintptr_t, std::size_t>>& runs) {
  constexpr std::size_t kStepBytes = 256U << 10U;
  without_gil([&] {
    for (const auto& [target, source, size] : runs) {
      for (std::size_t done = 0; done < size; done += kStepBytes) {
        std::memcpy(pointer_to<char>(target + done), pointer_to<char>(source + done),
                    std::min(kStepBytes, size - done));
      }
    }
  });
}

// It throws in a forked child, before that can touch a lock which a thread of its parent held.
rdma::Service& usable(const Service& service) {
  service.get->state().runtime->lock();
  return *service.get;
}

}  // namespace

void bind_rdma(nb::module_& module) {
  bind_rdma_values(module);
  module.def("copy_runs", copy_runs, "Each is the addresses of a target and a source, and a size.");
  module.def("has_rdma_device", rdma::has_rdma_device);
  module.def("try_rdma_device",
             [] { without_gil([] { rdma::UcxLink(rdma::UcxLink::Fabrics::rdma).address(); }); });
  module.def("rdma_refusal", [](const Ticket& ticket) -> std::optional<nb::str> {
    const actor::Reply reply = ticket.reply();
    return reply.status == Status::value ? std::nullopt : std::optional(to_text(reply.body.view()));
  });

  using Copies = std::vector<std::tuple<rdma::Handle, std::uint64_t, device::Span, bool, Words>>;
  nb::class_<Service>(module, "RdmaService")
      .def("__init__",
           [](Service* self, const Shared<Runtime>& runtime, const rdma::Settings& settings) {
             new (self) Service{unless_forked(new rdma::Service(runtime.get, settings))};
           })
      .def("configure",
           [](const Service& self, const rdma::Settings& settings) {
             usable(self).state().configure(settings);
           })
      .def("expose",
           [](const Service& self, const device::Span& memory, bool writable, const Words& guarded,
              std::uint64_t token) {
             return usable(self).expose({memory, writable, guards_at(guarded), token});
           })
      .def("transfer",
           [](const Service& self, const Copies& listed, double timeout, std::uint64_t token) {
             std::vector<rdma::Copy> copies;
             for (const auto& [buffer, offset, local, writes, guarded] : listed)
               copies.push_back({buffer, offset, local, writes, guards_at(guarded)});
             return usable(self).transfer(copies, seconds(timeout), token);
           })
      .def("drop", [](const Service& self,
                      const rdma::Handle& buffer) { return usable(self).drop(buffer); })
      .def("totals",
           [](const Service& self) {
             const auto totals = usable(self).state().registry.totals();
             return std::pair(totals.buffers, totals.bytes);
           })
      .def("await_completions",
           [](const Service& self) {
             bool any = false;
             without_gil([&] { any = self.get->state().completions.wait(); });
             return any;
           })
      .def("take_completions",
           [](const Service& self) {
             auto events = usable(self).state().completions.take();
             return std::tuple(std::move(events.released), std::move(events.stats),
                               std::move(events.notices));
           })
      .def("close", [](const Service& self) { without_gil([&] { self.get->close(); }); });
}

}  // namespace monarch::python
