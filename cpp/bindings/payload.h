#pragma once

#include "python.h"

namespace monarch::python {

/// A snapshot of `value` as a message's body: its pickle, and then the tensors and arrays that the
/// pickle refers to, each copied once.
Buffer pack(Runtime& runtime, nb::handle value);
/// The tensors and arrays in the result use the memory of `body`, and keep it alive.
nb::object unpack(const Buffer& body);

}  // namespace monarch::python
