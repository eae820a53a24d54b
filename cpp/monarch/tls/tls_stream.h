#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "monarch/io/event_loop.h"
#include "monarch/tls/tls_session.h"

namespace monarch::tls {

inline constexpr std::size_t kGreetingBytesMax = 4 << 10;
/// A peer that has sent this much without finishing its handshake and greeting is dropped.
inline constexpr std::size_t kOpeningBytesMax = 16 << 10;
/// The most that a stream reads in one turn of the loop, and about the most that it has room for.
/// With its records, a batch just fits in four of the kernel's 64 KiB packets.
inline constexpr std::size_t kStreamBatchBytes = 248 << 10;

/// A TLS stream is an authenticated, encrypted byte stream over a TCP or Unix socket, as `Dial` and
/// `TlsAcceptor` hand it out. It never blocks. Use it under the loop's mutex.
class TlsStream {
 public:
  /// The handlers are called from the loop, never from inside a method, and may destroy the stream.
  struct Handlers {
    /// The view ends with the call.
    std::function<void(std::string_view)> on_bytes;
    /// There is room again, or a flush that had to wait has got further.
    std::function<void()> on_room;
    /// At most once, after the last bytes. No handler is called after it.
    std::function<void(const std::string& reason)> on_closed;
  };
  using OnGreeting = std::function<void(std::optional<std::string>)>;

  /// Shakes hands and reads the peer's greeting, and no more until `start`. `on_greeting` is called
  /// like a handler, once, with nothing if that failed. Throws `Error` if TLS is not to be had.
  TlsStream(io::EventLoop& loop, io::Watch socket, TlsSession::Role role, const Key& key,
            OnGreeting on_greeting);
  TlsStream(const TlsStream&) = delete;
  TlsStream& operator=(const TlsStream&) = delete;
  /// What the socket has taken still goes out, and the rest is dropped. The connection ends for the
  /// peer even if a forked child holds a copy of the socket.
  ~TlsStream();

  struct Parts {
    io::Fd socket;
    std::unique_ptr<TlsSession> session;  // to be redirected
    std::string unsent;                   // ciphertext
    std::string received;                 // plaintext
  };
  /// In place of `start`: frees the connection from the loop.
  static Parts take_apart(std::unique_ptr<TlsStream> stream);

  /// Starts reading. Call it once, after the greeting. Bytes that came behind that are delivered
  /// first.
  void start(Handlers handlers);
  /// False while a batch waits for the socket, and for good once the connection is broken. So that
  /// a writer yields to the loop, a batch that the socket took at once also ends the room, until
  /// the next turn.
  bool has_room() const { return !broken_ && batch_bytes_ < kStreamBatchBytes; }
  /// Always accepts, and drops the bytes if the connection is broken. They may wait for `flush`.
  void write(std::string_view bytes);
  /// The first thing that each side writes. At most `kGreetingBytesMax`.
  void write_greeting(std::string_view greeting);
  /// Sends what was written: now, or else as the socket takes it.
  void flush();
  /// Nothing waits for the socket.
  bool flushed() const { return unsealed_.empty() && output_.empty(); }

  const TlsSession& session() const { return *session_; }
  int fd() const { return socket_.fd(); }
  /// Why the connection broke, or empty.
  const std::string& failure() const { return failure_; }

 private:
  void watch_input();
  void watch_output();
  void receive();
  void take_greeting(std::string_view bytes);
  void resume();
  void seal();
  void send_output();
  void break_off(const std::string& reason);

  io::Watch socket_;
  io::Timer resume_;
  OnGreeting on_greeting_;
  std::shared_ptr<const Handlers> handlers_;  // shared, so that one outlives a stream it destroys
  std::string opening_;                       // plaintext that came before `start`
  std::size_t opening_bytes_left_ = kOpeningBytesMax;
  std::string unsealed_;  // small writes that will share a record
  std::string output_;
  std::size_t sent_ = 0;  // of `output_`
  std::size_t batch_bytes_ = 0;
  std::unique_ptr<TlsSession> session_;
  std::string failure_;
  bool watching_output_ = false;
  bool socket_full_ = false;
  bool broken_ = false;
  bool input_ended_ = false;
};

}  // namespace monarch::tls
