#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <cstdint>
#include <string>

#include "monarch/base/check.h"
#include "monarch/base/error.h"

namespace monarch {

/// Each program defines it.
void fuzz(FuzzedDataProvider& input);

/// Bad input may be refused with an `Error`, and in no other way. True if it was not refused.
template <class Action>
bool accepts(Action action) {
  try {
    action();
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace monarch

// NOLINTNEXTLINE(misc-definitions-in-headers, readability-identifier-naming): libFuzzer's entry
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  FuzzedDataProvider input(data, size);
  monarch::fuzz(input);
  return 0;
}
