#pragma once

#include <cerrno>
#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <system_error>

namespace monarch {

/// An error code says what kind of failure an `Error` is.
enum class Code : std::uint8_t {
  invalid_argument,
  out_of_range,
  protocol,      // a peer sent bytes that make no sense
  system,        // the operating system refused
  mailbox_full,  // flow control refused a message
  unreachable,   // the callee has failed or was stopped
  raised,        // the callee's handler threw
  timeout,
};

/// Joins the printed forms of `parts`.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return std::move(out).str();
}

/// This is the one exception that the library throws. Its message is for the user.
class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(Code code, const Parts&... parts)
      : std::runtime_error(text(parts...)), code_(code) {}

  Code code() const { return code_; }

 private:
  Code code_;
};

/// Returns `result`, or throws with `errno` if it is a system call's -1.
template <class Result, class... Parts>
Result or_throw(Result result, const Parts&... action) {
  if (result != -1) return result;
  const std::string reason = std::generic_category().message(errno);
  throw Error(Code::system, "cannot ", action..., ": ", reason);
}

}  // namespace monarch
