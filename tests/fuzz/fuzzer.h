#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>

#include "monarch/base/check.h"
#include "monarch/base/error.h"

namespace monarch {

/// The fuzzer's bytes, taken from the front. Past their end, numbers are 0 and texts are empty.
class Input {
 public:
  explicit Input(std::string_view bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }
  std::string take(std::size_t size = std::string::npos) {
    std::string taken(rest_.substr(0, size));
    rest_.remove_prefix(taken.size());
    return taken;
  }
  template <class Number = std::uint8_t>
  Number number() {
    Number value = 0;
    take(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }
  bool flag() { return number() % 2 != 0; }
  std::string piece(std::size_t size_max = 255) { return take(number() % (size_max + 1)); }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[number() % choices.size()];
  }

 private:
  std::string_view rest_;
};

/// Each program defines it.
void fuzz(Input& input);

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
  monarch::Input input({reinterpret_cast<const char*>(data), size});
  monarch::fuzz(input);
  return 0;
}
