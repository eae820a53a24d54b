#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "monarch/tls/tls_stream.h"

namespace monarch::tls {

/// At most this many connections may have yet to prove the key and greet. Past it, an old one is
/// dropped.
inline constexpr std::size_t kHandshakesMax = 256;
inline constexpr std::chrono::seconds kHandshakeTimeout{10};

/// An acceptor takes connections on a listening socket, and passes on only those that prove the
/// key. It never blocks. Use it under the loop's mutex.
class TlsAcceptor {
 public:
  using OnAccepted = std::function<void(std::unique_ptr<TlsStream>, std::string greeting)>;
  /// A warning is a line for the user, about a wrong key or a failure to accept.
  struct Warning {
    std::string text;
    bool is_wrong_key = false;
  };
  using OnWarning = std::function<void(const Warning&)>;

  /// An accepted peer waits for an answer, by `write_greeting` and `flush`. `on_warning` is called
  /// at most every few seconds. Both are called from the loop, and may destroy the acceptor.
  /// `handshake_timeout` includes the greeting.
  TlsAcceptor(io::EventLoop& loop, io::Fd listener, Key key, OnAccepted on_accepted,
              OnWarning on_warning, Duration handshake_timeout = kHandshakeTimeout);
  TlsAcceptor(const TlsAcceptor&) = delete;
  TlsAcceptor& operator=(const TlsAcceptor&) = delete;

 private:
  struct Handshake {
    std::string address;
    Instant deadline;
    std::unique_ptr<TlsStream> stream;
  };
  using Handshakes = std::list<Handshake>;

  void watch_listener();
  void accept_some();
  void receive(io::Fd socket, std::string address);
  void decide(Handshakes::iterator handshake, std::optional<std::string> greeting);
  void evict();
  void expire();
  void pause(const std::string& reason);
  void warn(const Warning& warning);

  io::EventLoop& loop_;
  io::Watch listener_;
  Key key_;
  OnAccepted on_accepted_;
  OnWarning on_warning_;
  Duration handshake_timeout_;
  Handshakes handshakes_;  // oldest first
  io::Timer expiry_;
  io::Timer pause_;
  Instant quiet_until_;
};

}  // namespace monarch::tls
