#pragma once

#include "bindings/python.h"

// The hot paths of distributed tensors that need the interpreter: the controller issues each
// operator as an instruction, and a worker runs each instruction as a call of torch.
namespace monarch::python_dispatch {

namespace nb = nanobind;
using namespace nb::literals;
using python::unless_exiting;
using python::without_gil;

void bind_issuing(nb::module_& module);
void bind_running(nb::module_& module);

}  // namespace monarch::python_dispatch
