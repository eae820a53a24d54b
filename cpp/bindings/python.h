#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <algorithm>
#include <exception>
#include <optional>

#include "monarch/io/process.h"
#include "monarch/mesh/ticket.h"

// What every binding needs from the interpreter.
namespace monarch::python {

namespace nb = nanobind;
using namespace nb::literals;

/// This is Python's reference to something that C++ may drop last, on a thread without the GIL.
template <class T>
struct Shared {
  std::shared_ptr<T> get;
};

/// A mailbox is one actor's handle on the runtime: its inbox, and its name as a sender and an
/// owner.
struct Mailbox {
  std::shared_ptr<Runtime> runtime;
  InboxId id;
};

/// Sends a value or an exception to a call or a channel.
void answer(const Mailbox& from, const Port& port, nb::handle value, bool raised,
            std::uint16_t flags);

void bind_shape(nb::module_& module);
void bind_payload(nb::module_& module);
void bind_wire(nb::module_& module);
void bind_ticket(nb::module_& module);
void bind_mailbox(nb::module_& module);
void bind_mail(nb::module_& module, nb::class_<Mailbox>& mailbox);
void bind_workers(nb::module_& module, nb::class_<Shared<Runtime>>& runtime);
void bind_telemetry(nb::module_& module, nb::class_<Shared<Runtime>>& runtime);
void bind_process(nb::module_& module);
void bind_rdma(nb::module_& module);
void bind_collective(nb::module_& module);
void bind_quorum(nb::module_& module);
void bind_elastic(nb::module_& module);
void bind_planner(nb::module_& module);
void bind_sharding(nb::module_& module);
void bind_weights(nb::module_& module);
void bind_tensor_tree(nb::module_& module);
void bind_launch(nb::module_& module);

/// Owns something that has threads, which a forked child must therefore never destroy.
template <class T>
std::shared_ptr<T> unless_forked(T* made) {
  return {made, [depth = io::fork_depth()](T* object) {
            if (depth == io::fork_depth()) delete object;
          }};
}

template <class T>
T* pointer_to(std::uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): torch gives addresses as integers
  return reinterpret_cast<T*>(address);
}

/// An exiting interpreter ends a daemon thread that wants the GIL by unwinding its stack, which
/// C++ frames do not survive. Such a thread sleeps here instead, until the process is gone.
template <class Action>
auto unless_exiting(Action action) {
  try {
    return action();
  } catch (abi::__forced_unwind&) {
    for (;;) pause();
  }
}

/// Runs `action`, which returns nothing, with the GIL released.
template <class Action>
void without_gil(Action action) {
  std::exception_ptr error;
  PyThreadState* state = PyEval_SaveThread();
  try {
    action();
  } catch (...) {
    error = std::current_exception();
  }
  unless_exiting([&] { PyEval_RestoreThread(state); });
  if (error) std::rethrow_exception(error);
}

/// For `without_gil`: up to `timeout` seconds, and on the main thread until Ctrl-C.
WaitOptions wait_options(std::optional<double> timeout);
Duration seconds(double count);

inline nb::bytes to_bytes(std::string_view bytes) { return nb::bytes(bytes.data(), bytes.size()); }
inline std::string from_bytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
/// For text that may quote paths or output, which need not be UTF-8.
inline nb::str to_text(std::string_view text) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

}  // namespace monarch::python
