#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "monarch/tls/tls_stream.h"

namespace monarch::tls {

/// Splits "tcp://host:port". Throws `Error` for anything else.
std::pair<std::string, std::string> host_and_port(std::string_view address);

/// A dial is one attempt to connect to a worker, which ends if the dial is destroyed. It never
/// blocks. Use it under the loop's mutex.
class Dial {
 public:
  enum class DialError : std::uint8_t {
    unreachable,     // no such name, no route, a time-out, or whatever answered is no worker
    nobody_listens,  // the connection was refused, or there is no such socket
    wrong_key,
  };
  struct Result {
    std::unique_ptr<TlsStream> stream;  // null on failure
    std::string answer;
    DialError dial_error = DialError::unreachable;
    std::string reason;  // in plain words, which leave it to the caller to name the address
  };

  /// `address` is "tcp://host:port", "tcp://[v6]:port", "ipc:///path" or "ipc://@abstract".
  /// `greeting`, of at most `kGreetingBytesMax`, is sent only to a peer that has proved the key.
  /// `on_done` is called once, from the loop, within `timeout`, and may destroy the dial.
  /// `source` is the IP address to dial from; without one the kernel chooses.
  Dial(io::EventLoop& loop, const std::string& address, const Key& key, std::string greeting,
       Duration timeout, std::function<void(Result)> on_done, const std::string& source = {});
  Dial(const Dial&) = delete;
  Dial& operator=(const Dial&) = delete;
  ~Dial();

 private:
  class Attempt;
  std::unique_ptr<Attempt> attempt_;
};

}  // namespace monarch::tls
