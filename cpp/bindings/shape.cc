#include <nanobind/make_iterator.h>
#include <nanobind/operators.h>

#include "python.h"

namespace monarch::python {
namespace {

// A shape under the other name that Monarch's API has for it.
struct Region {
  Shape shape;

  bool operator==(const Region&) const = default;
};

struct SliceCursor {
  using value_type = Index;  // NOLINT(readability-identifier-naming)
  const Slice* slice;
  Index position;

  Index operator*() const { return slice->get(position); }
  SliceCursor& operator++() { return ++position, *this; }
  bool operator==(const SliceCursor&) const = default;
};

template <class T>
T member(std::optional<T> found, Index value) {
  if (!found) throw Error(Code::invalid_argument, value, " is not a member of the slice");
  return std::move(*found);
}

nb::tuple state(const Extent& extent) { return nb::make_tuple(extent.labels(), extent.sizes()); }
nb::tuple state(const Point& point) { return nb::make_tuple(point.rank(), point.extent()); }
nb::tuple state(const Shape& shape) {
  return nb::make_tuple(shape.extent().labels(), shape.slice());
}
nb::tuple state(const Region& region) { return state(region.shape); }
nb::tuple state(const Slice& slice) {
  return nb::make_tuple(slice.offset(), slice.sizes(), slice.strides());
}

// Equality, hashing and pickling, from the constructor's arguments.
template <class T>
nb::class_<T> value_class(nb::module_& module, const char* name, const char* doc) {
  return nb::class_<T>(module, name, doc)
      .def(
          "__eq__", [](const T& a, const T& b) { return a == b; }, nb::is_operator(),
          nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__", [](const T& self) { return nb::hash(nb::repr(state(self))); })
      .def(
          "__reduce__", [](const T& self) { return nb::make_tuple(nb::type<T>(), state(self)); },
          nb::sig("def __reduce__(self) -> tuple[object, ...]"));
}

// What makes `dict(x)` and `**x` work, given `__getitem__`.
template <class T, class ExtentOf>
void add_labels(nb::class_<T>& type, ExtentOf extent_of) {
  type.def("keys", [=](const T& self) { return extent_of(self).labels(); })
      .def("__len__", [=](const T& self) { return extent_of(self).labels().size(); })
      .def("__contains__",
           [=](const T& self, std::string_view label) {
             return extent_of(self).find(label).has_value();
           })
      .def("__iter__",
           [=](const T& self) {
             return nb::typed<nb::iterator, nb::str>(nb::iter(nb::cast(extent_of(self).labels())));
           })
      .def("items",
           [=](nb::pointer_and_handle<T> self) {
             std::vector<std::pair<std::string, Index>> items;
             for (const auto& label : extent_of(*self.p).labels()) {
               items.emplace_back(label, nb::cast<Index>(self.h[label.c_str()]));
             }
             return items;
           })
      .def("__repr__", &T::to_string);
}

Shape at(const Shape& shape, std::string_view label, Index index) {
  if (index < 0) throw std::overflow_error(text(label, "=", index, " is negative"));
  if (index >= shape.extent().size(label)) {
    throw Error(Code::invalid_argument, label, "=", index, " lies outside ", shape.to_string());
  }
  return shape.at(label, index);
}

Shape select(const Shape& shape, std::string_view label, const nb::slice& range) {
  const auto [begin, end, step, count] = range.compute(shape.extent().size(label));
  return shape.select(label, begin, end, step);
}

void bind_slice(nb::module_& module) {
  value_class<Slice>(module, "Slice", "A strided set of integers.")
      .def(nb::init<Index, Indices, Indices>(), "offset"_a, "sizes"_a, "strides"_a)
      .def_static("new_row_major", &Slice::row_major, "sizes"_a)
      .def_static("from_list", &Slice::from_list, "ranks"_a)
      .def_prop_ro("offset", &Slice::offset)
      .def_prop_ro("sizes", &Slice::sizes)
      .def_prop_ro("strides", &Slice::strides)
      .def_prop_ro("ndim", [](const Slice& self) { return self.sizes().size(); })
      .def("__len__", &Slice::count)
      .def("get",
           [](const Slice& self, std::uint64_t i) {
             if (std::cmp_less(i, self.count())) return self.get(Index(i));
             throw Error(Code::invalid_argument, "position ", i, " in a slice of ", self.count());
           })
      .def("__getitem__", [](const Slice& self, std::uint64_t i) { return self.get(Index(i)); })
      .def(
          "__getitem__",
          [](const Slice& self, const nb::slice& range) {
            const auto [begin, end, step, count] = range.compute(self.count());
            nb::list members;
            for (Index i = 0; i < Index(count); ++i) members.append(self.get(begin + (i * step)));
            return nb::tuple(members);
          },
          nb::sig("def __getitem__(self, range: slice, /) -> tuple[int, ...]"))
      .def(
          "__iter__",
          [](const Slice& self) {
            return nb::make_iterator(nb::type<Slice>(), "Iterator", SliceCursor{&self, 0},
                                     SliceCursor{&self, self.count()});
          },
          nb::keep_alive<0, 1>())
      .def("__contains__", [](const Slice& self, Index v) { return self.position(v).has_value(); })
      .def("index", [](const Slice& self, Index v) { return member(self.position(v), v); })
      .def("coordinates", [](const Slice& self, Index v) { return member(self.coordinates(v), v); })
      .def("nditem", &Slice::at)
      .def("__repr__", [](const Slice& self) {
        return nb::str("Slice(offset={}, sizes={}, strides={})").format(*state(self));
      });
}

}  // namespace

void bind_shape(nb::module_& module) {
  bind_slice(module);
  auto extent = value_class<Extent>(module, "Extent", "Ordered, named dimensions.");
  auto point = value_class<Point>(module, "Point", "One coordinate of an extent.");
  auto shape = value_class<Shape>(module, "Shape", "Labels for the dimensions of a slice.");
  auto region = value_class<Region>(module, "Region", "A labelled part of a larger mesh.");

  add_labels(extent, std::identity());
  extent.def(nb::init<Labels, Indices>(), "labels"_a, "sizes"_a)
      .def_prop_ro("labels", &Extent::labels)
      .def_prop_ro("sizes", &Extent::sizes)
      .def_prop_ro("nelements", &Extent::count)
      .def_prop_ro("region", [](const Extent& self) { return Region{Shape(self)}; })
      .def("__getitem__", &Extent::size);

  add_labels(point, [](const Point& self) -> const Extent& { return self.extent(); });
  point.def(nb::init<Index, Extent>(), "rank"_a, "extent"_a)
      .def_prop_ro("rank", &Point::rank)
      .def_prop_ro("extent", &Point::extent, nb::rv_policy::copy)
      .def("size",
           [](const Point& self, std::string_view label) { return self.extent().size(label); })
      .def("__getitem__", &Point::at);

  shape.def(nb::init<Labels, Slice>(), "labels"_a, "slice"_a)
      .def_static("unity", [] { return Shape(); })
      .def_prop_ro("labels", [](const Shape& self) { return self.extent().labels(); })
      .def_prop_ro("ndslice", &Shape::slice, nb::rv_policy::copy)
      .def_prop_ro("extent", &Shape::extent, nb::rv_policy::copy)
      .def_prop_ro("region", [](const Shape& self) { return Region{self}; })
      .def("__len__", [](const Shape& self) { return self.slice().count(); })
      .def("ranks",
           [](const Shape& self) {
             return nb::typed<nb::list, int>(nb::list(nb::cast(self.slice())));
           })
      .def("coordinates",
           [](const Shape& self, Index rank) {
             const Point found(member(self.slice().position(rank), rank), self.extent());
             return nb::typed<nb::dict, nb::str, int>(
                 nb::borrow<nb::dict>(nb::builtins()["dict"](found)));
           })
      .def("at", at, "label"_a, "index"_a)
      .def(
          "index",
          [](Shape self, const nb::kwargs& coordinates) {
            for (const auto [label, index] : coordinates) {
              self = at(self, nb::cast<std::string>(label), nb::cast<Index>(index));
            }
            return self;
          },
          nb::sig("def index(self, /, **coordinates: int) -> Shape"))
      .def("select", select, "label"_a, "slice"_a)
      .def("split", &Shape::split, "parts"_a, "sizes"_a)
      .def("flatten", &Shape::flatten, "label"_a)
      .def("__repr__", &Shape::to_string);

  region
      .def(
          "__init__",
          [](Region* self, Labels labels, Slice slice) {
            new (self) Region{{std::move(labels), std::move(slice)}};
          },
          "labels"_a, "slice"_a)
      .def_prop_ro("labels", [](const Region& self) { return self.shape.extent().labels(); })
      .def("slice", [](const Region& self) { return self.shape.slice(); })
      .def("as_shape", [](const Region& self) { return self.shape; })
      .def("point_of_base_rank",
           [](const Region& self, Index rank) {
             return Point(member(self.shape.slice().position(rank), rank), self.shape.extent());
           })
      .def("__repr__", [](const Region& self) { return "Region" + self.shape.to_string(); });
}

}  // namespace monarch::python
