#include <bit>
#include <set>

#include "dispatch.h"
#include "monarch/tensor/tensor_table.h"

// A worker's side of distributed tensors: it calls torch's operators for a tensor table.
namespace monarch::python_dispatch {
namespace {

using namespace tensor;
using Items = nb::typed<nb::list, nb::any>;
constexpr const char* kChanged =
    "_changed_inputs";  // as in monarch.tensor_engine._worker.user_code
using Table = TensorTable<nb::object, nb::object>;

nb::object call(nb::handle function, std::span<PyObject* const> arguments, nb::handle names = {}) {
  const std::size_t positional = arguments.size() - (names ? nb::len(names) : 0);
  PyObject* result = unless_exiting([&] {
    return PyObject_Vectorcall(function.ptr(), arguments.data(), positional, names.ptr());
  });
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// A filler fills an argument's gaps: `...` for a tensor, and `int` or `float` for an immediate.
struct Filler {
  std::span<const nb::object> tensors;
  std::span<const Word> immediates;

  nb::object fill(nb::handle pattern) {
    PyObject* object = pattern.ptr();
    if (object == Py_Ellipsis) return take(tensors);
    if (object == reinterpret_cast<PyObject*>(&PyLong_Type)) return nb::int_(take(immediates));
    if (object == reinterpret_cast<PyObject*>(&PyFloat_Type))
      return nb::float_(std::bit_cast<double>(take(immediates)));
    if (!PyList_CheckExact(object)) return nb::borrow(pattern);  // a tuple has no gaps
    nb::list filled;
    for (const nb::handle item : nb::borrow<nb::list>(pattern)) filled.append(fill(item));
    return filled;
  }

  template <class T>
  static const T& take(std::span<const T>& rest) {
    if (rest.empty()) throw Error(Code::protocol, "an instruction does not fit its form");
    return std::exchange(rest, rest.subspan(1)).front();
  }
};

// An operator is a function of torch, with the pattern of its arguments.
struct Operator {
  nb::object function;
  nb::list patterns;
  nb::object names;  // of the last of them, or none
  /// Gives the outputs among a result, with the inferred layouts, and whether that was the one
  /// output itself or nothing. Then later results need no look.
  nb::object sort_out;
  bool is_plain = false;
};
using Operators = std::unordered_map<Word, std::shared_ptr<Operator>>;

struct StoredRecording {
  Words words;
  std::vector<Id> results;
  nb::list tasks;
  Operators operators;
};

// An interpreter is what a worker keeps for one stream.
struct Interpreter {
  nb::object fault_of;  // takes an exception, a site and a count of instructions
  std::set<Word> own_meshes;
  Operators operators;
  std::unordered_map<Word, StoredRecording> recordings;
  Table table;
  Word count = 0;
};

// An executor runs instructions by calling torch's operators, or the worker's tasks.
class Executor final : public Table::Executor {
 public:
  Executor(Interpreter& interpreter, const Operators& operators, nb::list tasks, nb::handle worker)
      : interpreter_(interpreter),
        operators_(operators),
        tasks_(std::move(tasks)),
        worker_(worker) {}

  std::optional<nb::object> execute(const Instruction& next, std::span<const nb::object> inputs,
                                    const nb::object* cause,
                                    std::vector<nb::object>& outputs) override {
    ++interpreter_.count;
    const bool is_own = interpreter_.own_meshes.contains(next.mesh);
    try {
      if (next.form != kTask) {
        if (is_own && cause == nullptr) operate(next, inputs, outputs);
        return {};
      }
      nb::list given;
      for (const nb::object& input : inputs) given.append(input ? input : nb::none());
      const nb::object task = tasks_[tasks_done_++];
      nb::object result =
          call(worker_, std::array{task.ptr(), is_own ? Py_True : Py_False, given.ptr(),
                                   cause == nullptr ? Py_None : cause->ptr()});
      if (result.is_none()) return {};
      if (!nb::isinstance<nb::list>(result)) return result;  // a fault from another stream
      for (const nb::handle output : result) outputs.push_back(nb::borrow(output));
      return {};
    } catch (nb::python_error& error) {
      if (error.traceback()) PyException_SetTraceback(error.value().ptr(), error.traceback().ptr());
      if (nb::hasattr(error.value(), kChanged)) {
        spoiled_ = nb::cast<std::vector<std::size_t>>(error.value().attr(kChanged));
        nb::delattr(error.value(), kChanged);
      }
      return interpreter_.fault_of(error.value(), next.site, interpreter_.count);
    }
  }

  std::vector<std::size_t> take_spoiled() override { return std::exchange(spoiled_, {}); }

  nb::object discarded(const Instruction& next) override {
    return interpreter_.fault_of(nb::none(), next.site, ++interpreter_.count);
  }

  Routine recording(Word id) override {
    const StoredRecording& own = interpreter_.recordings.at(id);
    return {own.words, own.results,
            std::make_unique<Executor>(interpreter_, own.operators, own.tasks, worker_)};
  }

 private:
  void operate(const Instruction& next, std::span<const nb::object> inputs,
               std::vector<nb::object>& outputs) {
    Operator& op = *operators_.at(next.form);
    Filler filler{inputs, next.immediates};
    std::vector<nb::object> held;
    std::vector<PyObject*> arguments;
    held.reserve(op.patterns.size());
    arguments.reserve(op.patterns.size());
    for (const nb::handle pattern : op.patterns) {
      arguments.push_back(held.emplace_back(filler.fill(pattern)).ptr());
    }
    nb::object result = call(op.function, arguments, op.names);
    if (op.is_plain) return outputs.push_back(std::move(result));
    const nb::object sorted = call(op.sort_out, std::array{result.ptr()});
    for (const nb::handle output : sorted[0]) outputs.push_back(nb::borrow(output));
    op.is_plain = nb::cast<bool>(sorted[1]);
  }

  Interpreter& interpreter_;
  const Operators& operators_;
  nb::list tasks_;
  nb::handle worker_;
  std::size_t tasks_done_ = 0;
  std::vector<std::size_t> spoiled_;
};

Words words_of(const nb::bytes& bytes) {
  Words words(bytes.size() / sizeof(Word));
  std::ranges::copy_n(bytes.c_str(), words.size() * sizeof(Word),
                      reinterpret_cast<char*>(words.data()));
  return words;
}

}  // namespace

void bind_running(nb::module_& module) {
  nb::class_<Interpreter>(module, "TensorInterpreter")
      .def("__init__", [](Interpreter* self,
                          nb::object fault_of) { new (self) Interpreter{std::move(fault_of)}; })
      .def("__len__", [](const Interpreter& self) { return self.table.size(); })
      .def("join_mesh", [](Interpreter& self, Word mesh) { self.own_meshes.insert(mesh); })
      .def("define",
           [](Interpreter& self, Word form, nb::object function, Items patterns,
              const nb::typed<nb::tuple, nb::str, nb::ellipsis>& names, nb::object sort_out) {
             self.operators[form] = std::make_shared<Operator>(
                 Operator{std::move(function), std::move(patterns),
                          names.empty() ? nb::object() : nb::object(names), std::move(sort_out)});
           })
      .def("forget_before",
           [](Interpreter& self, Word form) {
             std::erase_if(self.operators, [&](const auto& entry) { return entry.first < form; });
           })
      .def("define_recording",
           [](Interpreter& self, Word id, const nb::bytes& words, std::vector<Id> results,
              Items tasks) {
             StoredRecording& made =
                 self.recordings[id] = {words_of(words), std::move(results), std::move(tasks)};
             for (std::span<const Word> rest = made.words; !rest.empty();) {
               const Word form = Instruction::take(rest).form;
               if (form >= 0) made.operators[form] = self.operators.at(form);
             }
           })
      .def("forget_recording", [](Interpreter& self, Word id) { self.recordings.erase(id); })
      .def(
          "run",
          [](Interpreter& self, const nb::bytes& words, Items tasks, nb::handle worker) {
            Executor executor(self, self.operators, std::move(tasks), worker);
            self.table.run(words_of(words), executor);
          },
          "`worker(task, is_own, inputs, cause)` gives a list of outputs, a fault or None.");
}

}  // namespace monarch::python_dispatch
