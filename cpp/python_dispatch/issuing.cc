#include <nanobind/stl/shared_ptr.h>

#include <bit>

#include "call_sites.h"
#include "monarch/tensor/log.h"
#include "monarch/tensor/recording.h"

// The controller's side of distributed tensors. The GIL is its lock, so nothing here calls Python
// between a look at the state and a change to it.
namespace monarch::python_dispatch {
namespace {

using namespace tensor;

// This is the shape, strides and type that were inferred for a tensor.
struct TensorLayout {
  nb::object description;
  nb::object make;  // a tensor that has no elements
  std::string key;
  std::string place_key;  // where it lies in its storage
};

struct Output {
  std::shared_ptr<TensorLayout> layout;
  Word base = Instruction::kFresh;
};

// An inference is what was inferred for an operator and the layouts of its arguments.
struct Inference {
  Word form = 0;
  std::vector<bool> written;
  std::vector<Output> outputs;
  nb::object assemble;  // takes the inputs and outputs. None if the result is the one output
};

// This is the controller's state for one stream: its log, and the inferences made for it.
struct InstructionStream {
  std::shared_ptr<Log> log = std::make_shared<Log>();
  nb::object stream;
  std::size_t length_max = 0;
  std::unordered_map<std::string, std::shared_ptr<Inference>> inferences;
  nb::list tasks;
  nb::list recorded_tasks;
};

// A ref is the native part of one of the controller's tensors.
struct Ref {
  Handle handle;
  std::shared_ptr<TensorLayout> layout;
  std::shared_ptr<InstructionStream> instructions;
  nb::object mesh;
  nb::object constant = nb::none();
};

// The traits say what an operator's inference depends on.
struct Traits {
  nb::object op;
  bool takes_immediates = false;
  bool sees_storage = false;
};

// These are the objects that all streams share. They are never destroyed, since they hold Python
// objects.
struct Globals {
  nb::object tensor_type;
  nb::object traits_of;
  nb::object active_stream;  // a ContextVar
  nb::object ref_name = nb::steal(PyUnicode_InternFromString("_ref"));
  std::unordered_map<PyObject*, Traits> traits;
  CallSites sites;
};
Globals& globals() {
  static auto* const all = new Globals;
  return *all;
}

// This holds an operator's arguments: what its inference depends on, and what varies from call to
// call.
struct OperatorCall {
  OperatorCall(nb::handle op, nb::handle args, nb::handle kwargs) {
    auto known = globals().traits.find(op.ptr());
    if (known == globals().traits.end()) {
      const auto [immediates, storage] = nb::cast<std::pair<bool, bool>>(globals().traits_of(op));
      known = globals().traits.emplace(op.ptr(), Traits{nb::borrow(op), immediates, storage}).first;
    }
    traits = &known->second;
    put('o', op.ptr());
    is_plain = add(args) && (kwargs.is_none() || add(kwargs));
  }

  template <class T>
  bool put(char kind, const T& value) {
    key.push_back(kind);
    key.append(reinterpret_cast<const char*>(&value), sizeof(T));  // NOLINT(*sizeof*): an address
    return true;
  }
  bool put_number(char kind, Word bits) {
    if (traits->takes_immediates) immediates.push_back(bits);
    return put(kind, traits->takes_immediates ? 0 : bits);
  }

  bool add(nb::handle value) {
    PyObject* object = value.ptr();
    if (PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(globals().tensor_type.ptr()))) {
      const Ref& ref = *refs.emplace_back(nb::cast<Ref*>(
          holds.emplace_back(nb::getattr(tensors.emplace_back(value), globals().ref_name))));
      if (!ref.layout) return false;
      key += ref.layout->key;
      if (traits->sees_storage) key += ref.layout->place_key;
      return true;
    }
    if (PyFloat_CheckExact(object))
      return put_number('f', std::bit_cast<Word>(PyFloat_AS_DOUBLE(object)));
    if (PyLong_CheckExact(object)) {
      int overflow = 0;
      const Word number = PyLong_AsLongLongAndOverflow(object, &overflow);
      if (overflow == 0) return put_number('i', number);
    }
    if (PyList_Check(object) || PyTuple_Check(object)) {
      const std::span items(PySequence_Fast_ITEMS(object), PySequence_Fast_GET_SIZE(object));
      return put('l', items.size()) &&
             std::ranges::all_of(items, [&](PyObject* item) { return add(item); });
    }
    if (PyDict_CheckExact(object)) {
      for (const auto [name, item] : nb::borrow<nb::dict>(value)) {
        if (!add(name) || !add(item)) return false;
      }
      return true;
    }
    const std::string_view type = Py_TYPE(object)->tp_name;
    if (value.is_none() || PyBool_Check(object) || type == "torch.dtype" ||
        type == "torch.layout" || type == "torch.memory_format") {
      return put('o', object);  // each is the only one of its value
    }
    if (type != "str" && type != "int" && type != "complex" && type != "torch.device") return false;
    const auto text = nb::cast<std::string>(type == "str" ? nb::borrow(value) : nb::repr(value));
    put(type[0] == 's' ? 's' : 'r', text.size());
    key += text;
    return true;
  }

  const Traits* traits = nullptr;
  bool is_plain = false;
  std::string key;
  Words immediates;
  std::vector<nb::handle> tensors;
  std::vector<nb::object> holds;
  std::vector<Ref*> refs;
};

std::vector<Ref> append(const std::shared_ptr<InstructionStream>& instructions,
                        Instruction instruction, const std::vector<Ref*>& inputs,
                        const std::vector<bool>& written, const std::vector<Output>& outputs,
                        nb::handle mesh, Word output_mesh) {
  Words words;
  words.reserve(inputs.size() + (2 * outputs.size()));
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    words.push_back((2 * inputs[i]->handle.id) + (written.at(i) ? 1 : 0));
  }
  std::vector<Ref> made;
  made.reserve(outputs.size());
  for (const auto& [layout, base] : outputs) {
    auto storage = base == Instruction::kFresh ? nullptr : inputs.at(base)->handle.storage;
    made.push_back({{instructions->log, output_mesh, std::move(storage)},
                    layout,
                    instructions,
                    nb::borrow(mesh)});
    words.insert(words.end(), {made.back().handle.id, base});
  }
  instruction.inputs = std::span(words).first(inputs.size());
  instruction.outputs = std::span(words).subspan(inputs.size());
  instructions->log->append(instruction);
  return made;
}

nb::object wrap(Ref&& ref) {
  nb::object tensor = ref.layout->make();
  nb::setattr(tensor, globals().ref_name, nb::cast(std::move(ref)));
  return tensor;
}

// Gives NotImplemented for whatever needs more thought. Once that is done, `mesh` says where.
nb::object issue(nb::handle op, nb::handle args, nb::handle kwargs,
                 std::shared_ptr<InstructionStream> instructions, nb::object mesh) {
  const OperatorCall call(op, args, kwargs);
  const bool is_vouched_for = instructions != nullptr;
  if (!call.is_plain || (!instructions && call.refs.empty())) return nb::not_implemented();
  const Word mesh_id = instructions ? nb::cast<Word>(mesh.attr("_id")) : call.refs[0]->handle.mesh;
  const Word site = globals().sites.current();
  if (!instructions)
    std::tie(instructions, mesh) = std::tie(call.refs[0]->instructions, call.refs[0]->mesh);
  const auto found = instructions->inferences.find(call.key);
  if (found == instructions->inferences.end()) return nb::not_implemented();
  const std::shared_ptr<Inference> known = found->second;
  if (!is_vouched_for) {
    PyObject* active = nullptr;
    PyContextVar_Get(globals().active_stream.ptr(), nullptr, &active);
    if (!instructions->stream.is(nb::steal(active)) ||
        instructions->log->length() >= instructions->length_max)
      return nb::not_implemented();
    for (std::size_t i = 0; i < call.refs.size(); ++i) {
      const Handle& input = call.refs[i]->handle;
      if (input.log != instructions->log || input.mesh != mesh_id || input.storage->is_watched ||
          input.storage->objection(known->written[i]) != nullptr)
        return nb::not_implemented();
    }
  }
  auto made =
      append(instructions,
             {.form = known->form, .mesh = mesh_id, .site = site, .immediates = call.immediates},
             call.refs, known->written, known->outputs, mesh, mesh_id);
  if (known->assemble.is_none()) return wrap(std::move(made.at(0)));
  nb::list all;
  for (const nb::handle input : call.tensors) all.append(input);
  for (Ref& ref : made) all.append(wrap(std::move(ref)));
  return known->assemble(all);
}

nb::bytes bytes_of(const Words& words) {
  return nb::bytes(words.data(), words.size() * sizeof(Word));
}

using Outputs = std::vector<std::pair<std::optional<std::shared_ptr<TensorLayout>>, Word>>;
std::vector<Output> outputs_of(const Outputs& pairs) {
  std::vector<Output> outputs;
  for (const auto& [layout, base] : pairs) outputs.push_back({layout.value_or(nullptr), base});
  return outputs;
}

void bind_refs(nb::module_& module) {
  nb::class_<TensorLayout>(module, "TensorLayout")
      .def("__init__", [](TensorLayout* self, nb::object description, nb::object make,
                          std::string key, std::string place_key) {
        new (self) TensorLayout{std::move(description), std::move(make), std::move(key),
                                std::move(place_key)};
      });
  nb::class_<Storage>(module, "TensorStorage")
      .def_ro("dropped_at", &Storage::dropped_at)
      .def_rw("borrowers", &Storage::borrowers)
      .def_rw("lent_mutably", &Storage::lent_mutably)
      .def_rw("read_only", &Storage::read_only)
      .def_rw("is_watched", &Storage::is_watched)
      .def("objection", [](const Storage& self, bool writes) {
        const char* code = self.objection(writes);
        return std::string(code == nullptr ? "" : code);
      });
  nb::class_<Ref>(module, "TensorRef", nb::is_weak_referenceable())
      .def_prop_ro("id", [](const Ref& self) { return self.handle.id; })
      .def_prop_ro("storage", [](const Ref& self) { return self.handle.storage; })
      .def_prop_ro(
          "mesh", [](const Ref& self) { return self.mesh; },
          nb::sig("def mesh(self) -> typing.Any"))
      .def_prop_ro(
          "stream", [](const Ref& self) { return self.instructions->stream; },
          nb::sig("def stream(self) -> typing.Any"))
      .def_prop_ro(
          "layout",
          [](const Ref& self) { return self.layout ? self.layout->description : nb::none(); },
          nb::sig("def layout(self) -> typing.Any"))
      .def_rw("constant", &Ref::constant,
              nb::for_getter(nb::sig("def constant(self) -> typing.Any")))
      .def(
          "make", [](const Ref& self) { return self.layout->make(); },
          nb::sig("def make(self) -> typing.Any"))
      .def("set_layout",
           [](Ref& self, std::shared_ptr<TensorLayout> layout) { self.layout = std::move(layout); })
      .def("drop", [](const Ref& self, std::string where) { self.handle.drop(std::move(where)); });
  nb::class_<Recording>(module, "RecordedInstructions")
      .def("does_the_same_as", &Recording::does_the_same_as)
      .def_prop_ro("words", [](const Recording& self) { return bytes_of(self.words); })
      .def_ro("length", &Recording::length)
      .def_ro("inputs", &Recording::inputs)
      .def_ro("written", &Recording::written)
      .def_ro("results", &Recording::results)
      .def_ro("made", &Recording::made);
}

}  // namespace

void bind_issuing(nb::module_& module) {
  bind_refs(module);
  using Self = const std::shared_ptr<InstructionStream>&;
  nb::class_<InstructionStream>(module, "InstructionStream", "One stream of one engine.")
      .def("__init__",
           [](InstructionStream* self, nb::object stream, std::size_t length_max) {
             new (self) InstructionStream{.stream = std::move(stream), .length_max = length_max};
           })
      .def_rw("length_max", &InstructionStream::length_max)
      .def_prop_ro("length", [](const InstructionStream& self) { return self.log->length(); })
      .def(
          "learn",
          [](InstructionStream& self, nb::handle op, nb::handle args, nb::handle kwargs, Word form,
             std::vector<bool> written, const Outputs& outputs, nb::object assemble) {
            self.inferences[OperatorCall(op, args, kwargs).key] = std::make_shared<Inference>(
                Inference{form, std::move(written), outputs_of(outputs), std::move(assemble)});
          },
          "op"_a, "args"_a, "kwargs"_a, "form"_a, "written"_a, "outputs"_a, "assemble"_a.none())
      .def("forget", [](InstructionStream& self) { self.inferences.clear(); })
      .def("add_task",
           [](Self self, nb::handle task, Word mesh, const std::vector<Ref*>& inputs,
              const std::vector<bool>& written, const Outputs& outputs, nb::handle output_mesh) {
             const Word output_id = nb::cast<Word>(output_mesh.attr("_id"));
             const Instruction head{.form = kTask, .mesh = mesh, .site = globals().sites.current()};
             self->tasks.append(task);
             if (self->log->is_recording()) self->recorded_tasks.append(task);
             return append(self, head, inputs, written, outputs_of(outputs), output_mesh,
                           output_id);
           })
      .def(
          "take",
          [](InstructionStream& self) {
            nb::list fresh;
            const std::size_t length = self.log->length();
            const Words words = self.log->take();
            std::swap(fresh, self.tasks);
            return nb::make_tuple(bytes_of(words), fresh, length);
          },
          nb::sig("def take(self) -> tuple[bytes, list[object], int]"))
      .def("mark",
           [](InstructionStream& self) { return std::pair(self.log->mark(), self.tasks.size()); })
      .def("discard_from",
           [](InstructionStream& self, std::size_t words, Py_ssize_t tasks) {
             self.log->discard_from(words);
             PyList_SetSlice(self.tasks.ptr(), tasks, PY_SSIZE_T_MAX, nullptr);
           })
      .def("await_work",
           [](const InstructionStream& self) {
             bool is_open = false;
             without_gil([&] { is_open = self.log->await_work(); });
             return is_open;
           })
      .def("close", [](InstructionStream& self) { self.log->close(); })
      .def("begin_recording", [](InstructionStream& self) { self.log->begin_recording(); })
      .def("end_recording",
           [](InstructionStream& self, const std::vector<Id>& arguments,
              const std::vector<Id>& results) {
             Recording recording = Recording::of(self.log->end_recording(), arguments, results);
             return std::pair(std::move(recording),
                              nb::object(std::exchange(self.recorded_tasks, nb::list())));
           })
      .def("replay",
           [](Self self, Word id, const Recording& recording, const std::vector<Ref*>& inputs,
              const std::vector<std::tuple<std::shared_ptr<TensorLayout>, nb::object, Word, Word>>&
                  results) {
             // Each result has a layout, a mesh and its id, and the input or result that it shares
             // memory with.
             const Instruction head{.form = kReplay, .site = globals().sites.current()};
             Words reads;
             std::vector<std::shared_ptr<Storage>> storages;
             for (const Ref* input : inputs) {
               reads.push_back(2 * input->handle.id);
               storages.push_back(input->handle.storage);
             }
             Words outputs;
             std::vector<Ref> made;
             for (const auto& [layout, mesh, mesh_id, base] : results) {
               auto storage = base == Instruction::kFresh ? nullptr : storages.at(base);
               made.push_back({{self->log, mesh_id, std::move(storage)}, layout, self, mesh});
               storages.push_back(made.back().handle.storage);
               outputs.insert(outputs.end(), {made.back().handle.id, Instruction::kFresh});
             }
             self->log->append({head.form, 0, head.site, reads, outputs, {&id, 1}});
             self->log->add_length(recording.length);
             return made;
           });

  module.def("set_up_tensors", [](nb::object type, nb::object traits_of) {
    globals().tensor_type = std::move(type);
    globals().traits_of = std::move(traits_of);
  });
  module.def("find_active_stream_in",
             [](nb::object variable) { globals().active_stream = std::move(variable); });
  module.def(
      "stack_of_site", [](Word site) { return globals().sites.stack(site); },
      nb::sig("def stack_of_site(site: int, /) -> list[tuple[types.CodeType, int]]"));
  module.def(
      "issue",
      [](nb::handle op, nb::handle args, nb::handle kwargs) {
        return issue(op, args, kwargs, nullptr, {});
      },
      "op"_a, "args"_a, "kwargs"_a.none());
  module.def("issue_on", issue);
}

}  // namespace monarch::python_dispatch
