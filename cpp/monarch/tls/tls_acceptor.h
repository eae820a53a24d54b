#pragma once

#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>

#include "monarch/tls/tls_stream.h"

namespace monarch {

/// Connections that have not yet proved the key and greeted. Past it, an old one is dropped.
inline constexpr std::size_t kHandshakesMax = 256;
inline constexpr std::chrono::seconds kHandshakeTimeout{10};

/// Takes connections on a listening socket, and lets in only those that prove the key. Never
/// blocks. Use it under the loop's mutex.
class TlsAcceptor {
 public:
  using OnAccepted = std::function<void(std::unique_ptr<TlsStream>, std::string greeting)>;
  using Complain = std::function<void(const std::string& line)>;

  /// A guest waits for an answer, by `write_greeting` and `flush`. `complain` gets a line for the
  /// user about a wrong key or a failure to accept, at most every few seconds. Both are called from
  /// the loop, and may destroy the acceptor. `handshake_timeout` includes the greeting.
  TlsAcceptor(EventLoop& loop, Fd listener, Key key, OnAccepted on_accepted, Complain complain,
              Duration handshake_timeout = kHandshakeTimeout);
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
  void receive(Fd socket, std::string address);
  void decide(Handshakes::iterator handshake, std::optional<std::string> greeting);
  void evict();
  void expire();
  void pause(const std::string& reason);
  void complain(const std::string& line);

  EventLoop& loop_;
  Watch listener_;
  Key key_;
  OnAccepted on_accepted_;
  Complain complain_;
  Duration handshake_timeout_;
  Handshakes handshakes_;  // oldest first
  Timer expiry_;
  Timer pause_;
  Instant quiet_until_;
};

}  // namespace monarch
