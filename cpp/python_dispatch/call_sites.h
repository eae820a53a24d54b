#pragma once

#include <unordered_map>

#include "dispatch.h"
#include "monarch/tensor/instruction.h"

#if PY_VERSION_HEX < 0x030B0000
#include <frameobject.h>
inline int PyFrame_GetLasti(PyFrameObject* frame) { return frame->f_lasti; }
#endif

namespace monarch::python_dispatch {

/// This numbers the Python stacks from which operations are issued.
class CallSites {
 public:
  /// Returns the number of the caller's stack. Past `kCountMax` different ones it is 0, which has
  /// no frames.
  tensor::Word current() {
    std::uint64_t hash = 0;
    walk([&](PyFrameObject* frame, nb::handle code) {
      const auto place = reinterpret_cast<std::uintptr_t>(code.ptr()) + PyFrame_GetLasti(frame);
      hash = (hash ^ place ^ (hash >> 29U)) * 0x9E3779B97F4A7C15U;
    });
    if (const auto known = numbers_.find(hash); known != numbers_.end()) return known->second;
    if (stacks_.size() >= kCountMax) return 0;
    nb::list stack;
    walk([&](PyFrameObject* frame, nb::handle code) {
      stack.append(nb::make_tuple(code, PyFrame_GetLineNumber(frame)));
    });
    stacks_.push_back(std::move(stack));
    return numbers_[hash] = std::ssize(stacks_) - 1;
  }

  /// Code objects and lines, the innermost first.
  const nb::list& stack(tensor::Word site) const { return stacks_.at(site); }

 private:
  static constexpr std::size_t kCountMax = 1U << 17U;
  static constexpr int kDepthMax = 48;

  template <class Visit>
  static void walk(Visit visit) {
    nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    for (int depth = 0; frame && depth < kDepthMax; ++depth) {
      auto* own = reinterpret_cast<PyFrameObject*>(frame.ptr());
      visit(own, nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(own))));
      frame = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(own)));
    }
  }

  std::unordered_map<std::uint64_t, tensor::Word> numbers_;
  std::vector<nb::list> stacks_{1};
};

}  // namespace monarch::python_dispatch
