#include "payload.h"

#include <cstring>
#include <deque>

#include "monarch/sharding/memory_overlap.h"
#include "monarch/wire/payload.h"

namespace monarch::python {
namespace {

using payload::aligned;
using payload::Word;

// Never released: daemon threads may pickle while the interpreter exits.
nb::handle pickle_dumps;
nb::handle pickle_loads;
nb::handle protocol;
nb::handle dump_anything;

// Memory that Python sees through the buffer protocol. A PickleBuffer must be made of this, and not
// of a memoryview: before 3.12.7, Python crashes if it collects such a pair in a cycle (gh-77894).
struct ExportedMemory {
  char* data;
  std::size_t size;
  Buffer body;
  nb::object owner;  // the collector does not see it
  bool is_read_only = false;
};

int export_memory(PyObject* self, Py_buffer* view, int flags) {
  const ExportedMemory& exported = *nb::inst_ptr<ExportedMemory>(self);
  return PyBuffer_FillInfo(view, self, exported.data, static_cast<Py_ssize_t>(exported.size),
                           exported.is_read_only ? 1 : 0, flags);
}

nb::object view_of(ExportedMemory exported) {
  return nb::steal(PyMemoryView_FromObject(nb::cast(std::move(exported)).ptr()));
}

ExportedMemory memory_of(nb::handle source) {
  nb::object view = nb::steal(PyMemoryView_FromObject(source.ptr()));
  if (!view) throw nb::python_error();
  const Py_buffer* buffer = PyMemoryView_GET_BUFFER(view.ptr());
  if (PyBuffer_IsContiguous(buffer, 'A') == 0) throw nb::value_error("the buffer has gaps");
  return {static_cast<char*>(buffer->buf),
          static_cast<std::size_t>(buffer->len),
          {},
          std::move(view),
          buffer->readonly != 0};
}

class Bytes {
 public:
  explicit Bytes(nb::handle source) {
    if (PyObject_GetBuffer(source.ptr(), &view_, PyBUF_ANY_CONTIGUOUS) != 0) {
      throw nb::python_error();
    }
  }
  Bytes(const Bytes&) = delete;
  Bytes& operator=(const Bytes&) = delete;
  ~Bytes() { PyBuffer_Release(&view_); }

  std::size_t size() const { return static_cast<std::size_t>(view_.len); }
  void copy_to(char* target, void (*interrupt)()) const {
    for (std::size_t done = 0; done < size(); done += Runtime::kStepBytes) {
      if (done != 0 && interrupt != nullptr) interrupt();
      std::memcpy(target + done, static_cast<const char*>(view_.buf) + done,
                  std::min(Runtime::kStepBytes, size() - done));
    }
  }

 private:
  Py_buffer view_{};
};

// True for a small value of built-in types, which the standard pickler handles as cloudpickle
// would, and much sooner. `budget` bounds the search, and so ends it in a cycle.
bool is_plain(PyObject* value, int& budget) {
  if (--budget < 0) return false;
  if (value == Py_None || PyLong_CheckExact(value) || PyFloat_CheckExact(value) ||
      PyBool_Check(value)) {
    return true;
  }
  constexpr Py_ssize_t kLengthMax = transport::SegmentPool::kBytesMin;
  if (PyUnicode_CheckExact(value)) return PyUnicode_GET_LENGTH(value) < kLengthMax;
  if (PyBytes_CheckExact(value)) return PyBytes_GET_SIZE(value) < kLengthMax;
  if (PyTuple_CheckExact(value) || PyList_CheckExact(value)) {
    PyObject** items = PySequence_Fast_ITEMS(value);
    return std::all_of(items, items + PySequence_Fast_GET_SIZE(value),
                       [&](PyObject* item) { return is_plain(item, budget); });
  }
  if (!PyDict_CheckExact(value)) return false;
  PyObject* key = nullptr;
  PyObject* item = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(value, &position, &key, &item) != 0;) {
    if (!is_plain(key, budget) || !is_plain(item, budget)) return false;
  }
  return true;
}

// Calls Python code, during which the interpreter may start to exit.
nb::object call(nb::handle function, std::initializer_list<PyObject*> arguments,
                nb::handle keywords = {}) {
  const std::size_t positional = arguments.size() - (keywords ? nb::len(keywords) : 0);
  PyObject* result = unless_exiting([&] {
    return PyObject_Vectorcall(function.ptr(), arguments.begin(), positional, keywords.ptr());
  });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

Buffer pack_plain(Runtime& runtime, nb::handle value) {
  const nb::object pickle = call(pickle_dumps, {value.ptr(), protocol.ptr()});
  const std::array<Word, 2> table{1, static_cast<Word>(PyBytes_GET_SIZE(pickle.ptr()))};
  Buffer body = runtime.allocate(sizeof table + table[1]);
  std::memcpy(body.data(), table.data(), sizeof table);
  std::memcpy(body.data() + sizeof table, PyBytes_AS_STRING(pickle.ptr()), table[1]);
  return body;
}

using Numbers = std::vector<std::int64_t>;

// Each view is an address, an element's bytes, sizes, strides, and the bytes in a unit of those.
std::vector<std::tuple<std::vector<std::size_t>, std::int64_t, std::int64_t>> overlaps_among(
    std::vector<std::tuple<std::int64_t, std::int64_t, Numbers, Numbers, std::int64_t>> given) {
  std::vector<sharding::Strided> views;
  views.reserve(given.size());
  for (auto& [address, element_bytes, sizes, strides, unit_bytes] : given) {
    for (std::int64_t& stride : strides) stride *= unit_bytes;
    views.push_back({address, element_bytes, std::move(sizes), std::move(strides)});
  }
  decltype(overlaps_among({})) groups;
  for (sharding::MemoryOverlap& group : sharding::find_memory_overlaps(views)) {
    groups.emplace_back(std::move(group.members), group.begin, group.end);
  }
  return groups;
}

}  // namespace

Buffer pack(Runtime& runtime, nb::handle value) {
  if (int budget = 256; is_plain(value.ptr(), budget)) return pack_plain(runtime, value);

  const nb::object dumped = call(dump_anything, {value.ptr()});
  const nb::object chunks = dumped[0];
  const nb::object buffers = dumped[1];
  std::vector<Word> table{1 + nb::len(buffers), 0};
  std::deque<Bytes> pieces;
  std::vector<std::size_t> offsets;
  std::size_t end = (1 + table[0]) * sizeof(Word);
  for (const nb::handle chunk : chunks) {
    offsets.push_back(end);
    end += pieces.emplace_back(chunk).size();
    table[1] += pieces.back().size();
  }
  for (const nb::handle buffer : buffers) {
    offsets.push_back(aligned(end));
    table.push_back(pieces.emplace_back(buffer).size());
    end = offsets.back() + table.back();
  }

  Buffer body;
  const auto fill = [&] {
    const auto interrupt = wait_options({}).interrupt;
    body = runtime.allocate(end, interrupt);
    std::memcpy(body.data(), table.data(), table.size() * sizeof(Word));
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      pieces[i].copy_to(body.data() + offsets[i], interrupt);
    }
  };
  if (end < transport::SegmentPool::kBytesMin) {
    fill();
  } else {
    without_gil(fill);
  }
  return body;
}

nb::object unpack(const Buffer& body) {
  nb::object pickle;
  nb::object buffers;
  payload::for_each_part(body.view(), [&](std::size_t index, std::string_view part) {
    char* start = body.data() + (part.data() - body.data());
    if (index == 0) {
      pickle = nb::steal(PyMemoryView_FromMemory(start, std::ssize(part), PyBUF_READ));
      return;
    }
    if (!buffers) buffers = nb::list();
    // A small part is copied, so that keeping it does not keep a large message.
    const bool apart = part.size() < transport::SegmentPool::kBytesMin &&
                       body.size() >= transport::SegmentPool::kBytesMin;
    const Buffer memory = apart ? Buffer::copy_of(part) : body;
    nb::borrow<nb::list>(buffers).append(
        view_of({apart ? memory.data() : start, part.size(), memory, {}}));
  });
  if (!buffers) return call(pickle_loads, {pickle.ptr()});
  return call(pickle_loads, {pickle.ptr(), buffers.ptr()}, nb::make_tuple("buffers"));
}

void bind_payload(nb::module_& module) {
  const nb::module_ pickle = nb::module_::import_("_pickle");
  pickle_dumps = nb::object(pickle.attr("dumps")).release();
  pickle_loads = nb::object(pickle.attr("loads")).release();
  protocol = nb::int_(5).release();

  static PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_memory)}, {}};
  const nb::class_<ExportedMemory> exported(module, "ExportedMemory", nb::type_slots(slots));
  module.def(
      "memory_at",
      [](std::uintptr_t address, std::size_t size, nb::object owner) {
        return ExportedMemory{pointer_to<char>(address), size, {}, std::move(owner)};
      },
      nb::sig("def memory_at(address: int, size: int, owner: object, /) -> typing.Any"));
  module.def("memory_of", memory_of, nb::sig("def memory_of(source: object, /) -> typing.Any"));
  module.def("find_memory_overlaps", overlaps_among);
  module.def(
      "set_pickler", [](nb::object dump) { dump_anything = dump.release(); },
      "`dump(value)` returns the pickle's chunks and the out-of-band buffers.");
}

}  // namespace monarch::python
