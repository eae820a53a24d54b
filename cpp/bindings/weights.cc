#include "monarch/weights/layout.h"
#include "monarch/weights/version_catalog.h"
#include "python.h"

namespace monarch::python {
namespace {

using Pieces = std::vector<sharding::Piece>;
using weights::ReadPlan;
using weights::ShardLayout;
using weights::StoredTensor;
using weights::VersionLayout;

using ListedTensor = std::tuple<std::string, std::string, std::uint32_t, Indices, Indices, Pieces,
                                bool, std::uint64_t>;

ShardLayout arrange_shard(std::vector<ListedTensor> listed) {
  std::vector<StoredTensor> tensors;
  std::vector<std::uint64_t> tie_ids;
  for (auto& [name, dtype, element_bytes, shape, local_shape, pieces, is_pickle, tie_id] : listed) {
    tensors.push_back({std::move(name), std::move(dtype), element_bytes, std::move(shape),
                       std::move(local_shape), std::move(pieces), is_pickle});
    tie_ids.push_back(tie_id);
  }
  return ShardLayout::arrange(std::move(tensors), tie_ids);
}

ReadPlan plan_reads(const VersionLayout& version,
                    std::vector<std::pair<std::string, Pieces>> listed) {
  std::vector<weights::WantedTensor> wanted;
  wanted.reserve(listed.size());
  for (auto& [name, pieces] : listed) wanted.push_back({std::move(name), std::move(pieces)});
  return version.plan(wanted);
}

auto list_reads(const ReadPlan& plan) {
  std::vector<std::tuple<std::size_t, const StoredTensor*, Indices, Indices, Indices>> reads;
  reads.reserve(plan.reads.size());
  for (const auto& [wanted, shard, stored, overlap] : plan.reads) {
    reads.emplace_back(shard, stored, overlap.source_offset, overlap.target_offset, overlap.size);
  }
  return reads;
}

void bind_layouts(nb::module_& module) {
  module.def("shard_block_bytes", weights::block_bytes);
  nb::class_<StoredTensor>(module, "StoredTensor")
      .def_ro("name", &StoredTensor::name)
      .def_ro("dtype", &StoredTensor::dtype)
      .def_ro("shape", &StoredTensor::shape)
      .def_ro("local_shape", &StoredTensor::local_shape)
      .def_ro("is_pickle", &StoredTensor::is_pickle)
      .def_ro("start", &StoredTensor::start);
  nb::class_<ShardLayout>(module, "ShardLayout")
      .def_static("arrange", arrange_shard,
                  "Each tensor is a name, a dtype, an element's bytes, the whole shape, the local "
                  "shape, the pieces, whether it is a pickle, and an id that tied tensors share.")
      .def_static("from_bytes",
                  [](const nb::bytes& bytes) { return ShardLayout::from_bytes(from_bytes(bytes)); })
      .def("to_bytes", [](const ShardLayout& self) { return to_bytes(self.to_bytes()); })
      .def_prop_ro("size", &ShardLayout::bytes)
      .def("starts", [](const ShardLayout& self) {
        std::vector<std::uint64_t> starts;
        starts.reserve(self.tensors().size());
        for (const StoredTensor& tensor : self.tensors()) starts.push_back(tensor.start);
        return starts;
      });
  nb::class_<ReadPlan>(module, "ReadPlan")
      .def("reads", list_reads, nb::rv_policy::reference_internal,
           "Each is a shard, a tensor in it, the offsets of a box there and in the reader's "
           "tensor, and the box's size.")
      .def("shards", &ReadPlan::shards)
      .def("blocks",
           [](const ReadPlan& self, std::size_t shard) { return to_bytes(self.blocks(shard)); });
  nb::class_<VersionLayout>(module, "VersionLayout")
      .def(nb::init<std::vector<ShardLayout>>())
      .def("names", &VersionLayout::names)
      .def("first", &VersionLayout::first, nb::rv_policy::reference_internal)
      .def("check_complete", &VersionLayout::check_complete)
      .def("check_replicas_agree", &VersionLayout::check_replicas_agree)
      .def("plan", plan_reads);
}

}  // namespace

void bind_weights(nb::module_& module) {
  using weights::VersionCatalog;
  bind_layouts(module);
  nb::class_<VersionCatalog>(module, "VersionCatalog")
      .def(nb::init<>())
      .def_prop_ro("newest", &VersionCatalog::newest)
      .def("needed", &VersionCatalog::needed)
      .def("commit", &VersionCatalog::commit)
      .def("pin", &VersionCatalog::pin)
      .def("unpin", &VersionCatalog::unpin)
      .def("lose", &VersionCatalog::lose)
      .def("source", &VersionCatalog::source);
}

}  // namespace monarch::python
