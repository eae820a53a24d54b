#include <unordered_map>

#include "monarch/quorum/digest.h"
#include "python.h"

// The loops over all tensors of a state. They see a tensor only through its public attributes.
namespace monarch::python {
namespace {

/// `TensorReader` asks torch's tensors about themselves.
class TensorReader {
 public:
  TensorReader() : TensorReader(nb::module_::import_("torch")) {}

  bool is_tensor(nb::handle value) const {
    return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(tensor_.ptr())) != 0;
  }

  /// Whether it is a dense `Tensor` or `Parameter`, and of no subclass.
  bool is_ordinary(nb::handle value) const {
    return (value.type().is(tensor_) || value.type().is(parameter_)) &&
           nb::getattr(value, layout_).is(strided_) && !has(value, is_quantized_);
  }

  nb::tuple layout_of(nb::handle tensor) const {
    return nb::make_tuple(nb::getattr(tensor, dtype_), nb::getattr(tensor, shape_),
                          tensor.attr(stride_)(), nb::getattr(tensor, is_cpu_));
  }

  /// Returns the memory of an ordinary tensor, if that is its values in their order, on the CPU.
  std::optional<std::string_view> values_of(nb::handle tensor) const {
    if (!has(tensor, is_cpu_) || !says(tensor, is_contiguous_) || says(tensor, is_conj_) ||
        says(tensor, is_neg_))
      return {};
    const auto address = nb::cast<std::uintptr_t>(tensor.attr(data_ptr_)());
    const auto offset = nb::cast<std::size_t>(tensor.attr(storage_offset_)());
    const bool was_freed = address == offset * nb::cast<std::size_t>(tensor.attr(itemsize_));
    if (address == 0 || was_freed) return {};
    return std::string_view(pointer_to<char>(address), nb::cast<std::size_t>(tensor.attr(nbytes_)));
  }

 private:
  explicit TensorReader(const nb::module_& torch)
      : tensor_(torch.attr("Tensor")),
        parameter_(torch.attr("nn").attr("Parameter")),
        strided_(torch.attr("strided")) {}

  static nb::object name(const char* text) { return nb::steal(PyUnicode_InternFromString(text)); }
  static bool has(nb::handle tensor, nb::handle flag) { return nb::cast<bool>(tensor.attr(flag)); }
  static bool says(nb::handle tensor, nb::handle method) {
    return nb::cast<bool>(tensor.attr(method)());
  }

  nb::object tensor_, parameter_, strided_;
  nb::object layout_ = name("layout"), is_quantized_ = name("is_quantized");
  nb::object dtype_ = name("dtype"), shape_ = name("shape"), stride_ = name("stride");
  nb::object is_cpu_ = name("is_cpu"), is_contiguous_ = name("is_contiguous");
  nb::object is_conj_ = name("is_conj"), is_neg_ = name("is_neg");
  nb::object data_ptr_ = name("data_ptr"), storage_offset_ = name("storage_offset");
  nb::object itemsize_ = name("itemsize"), nbytes_ = name("nbytes");
};

/// A `TensorFinder` is a pickler's `persistent_id`. It numbers the tensors, and groups them.
class TensorFinder {
 public:
  explicit TensorFinder(nb::object shard_of) : shard_of_(std::move(shard_of)) {}

  std::optional<std::size_t> index_of(nb::handle value) {
    if (!reader_.is_tensor(value)) return {};
    if (const auto known = indices_.find(value.ptr()); known != indices_.end())
      return known->second;
    const nb::object shard = reader_.is_ordinary(value) ? nb::borrow(value) : shard_of_(value);
    if (shard.is_none()) return {};
    const std::size_t index = indices_.size();
    indices_.emplace(value.ptr(), index);
    shards.append(shard);
    if (!shard.is(value)) wrappers[nb::int_(index)] = value;
    const nb::tuple layout = reader_.layout_of(shard);
    if (!groups.contains(layout)) groups[layout] = nb::list();
    nb::borrow<nb::list>(groups[layout]).append(index);
    return index;
  }

  // These also keep what was found alive, so that no other object gets its address.
  nb::list shards;
  nb::dict wrappers;
  nb::dict groups;

 private:
  TensorReader reader_;
  nb::object shard_of_;
  std::unordered_map<PyObject*, std::size_t> indices_;
};

/// A `TreeDigest` adds up the digests of a tree's leaves, each of which is seeded with its path.
class TreeDigest {
 public:
  explicit TreeDigest(nb::object simplify) : simplify_(std::move(simplify)) {}

  // NOLINTNEXTLINE(misc-no-recursion): Python's own limit bounds the depth
  void add(nb::handle value, std::uint64_t path) {
    if (Py_EnterRecursiveCall(" in a digest of a state") != 0) throw nb::python_error();
    const std::unique_ptr<TreeDigest, void (*)(TreeDigest*)> leave(
        this, [](TreeDigest*) { Py_LeaveRecursiveCall(); });
    if (nb::isinstance<nb::dict>(value)) {
      for (const nb::handle item : nb::list(value.attr("items")()))
        add(item[1], of_text(nb::str(nb::object(item[0])), path));
    } else if (nb::isinstance<nb::list>(value) || nb::isinstance<nb::tuple>(value)) {
      std::uint64_t index = 0;
      for (const nb::handle member : value) add(member, quorum::digest_of({}, path + ++index));
    } else if (!add_leaf(value, path)) {
      const nb::object simple = simplify_(value);
      if (!simple.is_none()) add(simple, path);
    }
  }

  std::uint64_t total() const { return total_; }

 private:
  static std::uint64_t of_text(nb::handle value, std::uint64_t seed) {
    const auto text = nb::steal<nb::str>(PyObject_ASCII(value.ptr()));
    if (!text.is_valid()) throw nb::python_error();
    return quorum::digest_of(text.c_str(), seed);
  }

  bool add_leaf(nb::handle value, std::uint64_t path) {
    std::optional<std::string_view> bytes;
    if (reader_.is_ordinary(value)) {
      bytes = reader_.values_of(value);
    } else if (nb::isinstance<nb::bytes>(value)) {
      bytes.emplace(nb::borrow<nb::bytes>(value).c_str(), nb::len(value));
    } else if (value.is_none() || PyLong_Check(value.ptr()) || PyFloat_CheckExact(value.ptr()) ||
               PyUnicode_CheckExact(value.ptr())) {
      total_ += of_text(value, path);
      return true;
    }
    if (!bytes) return false;
    const auto read = [&] { total_ += quorum::digest_of(*bytes, path); };
    bytes->size() > kBytesWithGilMax ? without_gil(read) : read();
    return true;
  }

  static constexpr std::size_t kBytesWithGilMax = 64U << 10U;

  TensorReader reader_;
  nb::object simplify_;
  std::uint64_t total_ = 0;
};

}  // namespace

void bind_tensor_tree(nb::module_& module) {
  nb::class_<TensorFinder>(module, "TensorFinder")
      .def(nb::init<nb::object>(), "shard_of"_a,
           "For any but an ordinary tensor, `shard_of` gives the one that it wraps, or None.")
      .def("index_of", &TensorFinder::index_of, "value"_a.none())
      .def_ro("shards", &TensorFinder::shards, nb::sig("def shards(self) -> list[typing.Any]"))
      .def_ro("wrappers", &TensorFinder::wrappers,
              nb::sig("def wrappers(self) -> dict[int, typing.Any]"),
              "The tensors that wrap their shards, by index.")
      .def_ro("groups", &TensorFinder::groups,
              nb::sig("def groups(self) -> dict[tuple[typing.Any, ...], list[int]]"),
              "The indices, by dtype, shape, strides and is_cpu.");
  module.def(
      "digest_tree",
      [](nb::handle tree, nb::object simplify) {
        TreeDigest digest(std::move(simplify));
        digest.add(tree, 0);
        return digest.total();
      },
      "tree"_a.none(), "simplify"_a,
      "`simplify` turns any other leaf into a dict, bytes or a contiguous CPU tensor, or gives "
      "None to leave it out.");
}

}  // namespace monarch::python
