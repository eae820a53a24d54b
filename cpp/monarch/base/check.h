#pragma once

#include <cstdio>
#include <cstdlib>

namespace monarch {

[[noreturn]] inline void check_failed(const char* condition, const char* file, int line) {
  std::fprintf(stderr, "monarch: internal check failed at %s:%d: %s\n", file, line, condition);
  std::abort();
}

}  // namespace monarch

/// Aborts on a bug of ours, in release builds too. Bad input throws `Error` instead.
#define MONARCH_CHECK(condition) \
  ((condition) ? void(0) : ::monarch::check_failed(#condition, __FILE__, __LINE__))
