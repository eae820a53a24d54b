#pragma once

#include <dlfcn.h>

#include <string>

#include "monarch/base/error.h"

namespace monarch::io {

/// This is a shared library that is loaded at run time, and stays loaded. It throws `Error`.
class Library {
 public:
  /// A copy that the process has loaded already under this name is used first.
  explicit Library(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_NOW)) {
    check(handle_);
  }

  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(check(dlsym(handle_, name)));
  }

 private:
  static void* check(void* found) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message for each thread
    return found != nullptr ? found : throw Error(Code::system, "cannot load ", dlerror());
  }

  void* handle_;
};

}  // namespace monarch::io
