#include "monarch/sharding/reshard.h"
#include "python.h"

namespace monarch::python {

void bind_sharding(nb::module_& module) {
  using namespace sharding;
  nb::class_<AxisSplit>(module, "AxisSplit").def(nb::init<std::uint32_t, std::uint32_t, Indices>());
  nb::class_<Piece>(module, "Piece")
      .def(nb::init<Indices, Indices, Indices>(), "offset"_a, "size"_a, "local_offset"_a)
      .def_ro("offset", &Piece::offset)
      .def_ro("size", &Piece::size)
      .def_ro("local_offset", &Piece::local_offset);
  nb::class_<Selection>(module, "Selection")
      .def(nb::init<const Indices&>())
      .def("keep_chunk", &Selection::keep_chunk)
      .def("local_shape", &Selection::local_shape)
      .def("pieces", &Selection::pieces);
  nb::class_<Sharding>(module, "Sharding")
      .def(nb::init<Indices, std::vector<AxisSplit>, std::vector<std::uint32_t>>())
      .def_prop_ro("shape", &Sharding::shape)
      .def("holds", &Sharding::holds)
      .def("local_shape", &Sharding::local_shape)
      .def("pieces", &Sharding::pieces)
      .def("is_first_holder", &Sharding::is_first_holder);
  nb::class_<PieceTransfer>(module, "PieceTransfer")
      .def_ro("sender", &PieceTransfer::sender)
      .def_ro("receiver", &PieceTransfer::receiver)
      .def_ro("sender_offset", &PieceTransfer::sender_offset)
      .def_ro("receiver_offset", &PieceTransfer::receiver_offset)
      .def_ro("size", &PieceTransfer::size);
  module.def("reshard", reshard);
}

}  // namespace monarch::python
