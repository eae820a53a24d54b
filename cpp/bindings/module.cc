#include "python.h"
#include "python_dispatch/dispatch.h"

namespace monarch::python {
namespace {

void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void translate(const std::exception_ptr& thrown, void* mailbox_full) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyObject* type = PyExc_RuntimeError;
    if (error.code() == Code::invalid_argument) type = PyExc_ValueError;
    if (error.code() == Code::out_of_range) type = PyExc_IndexError;
    if (error.code() == Code::mailbox_full) type = static_cast<PyObject*>(mailbox_full);
    PyErr_SetObject(type, to_text(error.what()).ptr());
  }
}

nb::object without_collecting(const nb::callable& builtin, const nb::args& args) {
  const bool was_enabled = PyGC_Disable() != 0;
  PyObject* result = PyObject_CallObject(builtin.ptr(), args.ptr());
  if (was_enabled) PyGC_Enable();
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

}  // namespace

Duration seconds(double count) {
  constexpr double kCentury = 3.2e9;  // longer would overflow an Instant
  return std::chrono::ceil<Duration>(std::chrono::duration<double>(std::min(count, kCentury)));
}

WaitOptions wait_options(std::optional<double> timeout) {
  thread_local const bool is_main_thread = gettid() == getpid();
  return {timeout ? Clock::now() + seconds(*timeout) : kNever,
          is_main_thread ? check_signals : nullptr};
}

}  // namespace monarch::python

NB_MODULE(_native, module) {
  using namespace monarch::python;
  // Actors' threads hold objects of ours until the very end.
  nb::set_leak_warnings(false);

  const std::string name = nb::cast<std::string>(module.attr("__name__")) + ".MailboxFull";
  PyObject* mailbox_full =
      PyErr_NewExceptionWithDoc(name.c_str(), "Flow control refused a message, which was not sent.",
                                PyExc_RuntimeError, nullptr);
  module.attr("MailboxFull") = nb::handle(mailbox_full);
  nb::register_exception_translator(translate, mailbox_full);

  module.def("without_collecting", without_collecting,
             nb::sig("def without_collecting(builtin: object, /, *args: object) -> typing.Any"),
             "For a function that keeps the GIL, so that no other thread sees the collector off.");

  bind_shape(module);
  bind_payload(module);
  bind_wire(module);
  bind_ticket(module);
  bind_mailbox(module);
  bind_process(module);
  bind_rdma(module);
  bind_collective(module);
  bind_quorum(module);
  bind_elastic(module);
  bind_planner(module);
  bind_sharding(module);
  bind_weights(module);
  bind_tensor_tree(module);
  monarch::python_dispatch::bind_issuing(module);
  monarch::python_dispatch::bind_running(module);
  bind_launch(module);
}
