#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "monarch/tls/dial.h"
#include "monarch/tls/tls_acceptor.h"

namespace monarch::tls {

/// A control channel carries small messages over TLS between programs that share a key but are no
/// part of one job, such as launchers. Any thread may use it, and it never blocks. A connection
/// ends when the peer's kernel has not answered for `liveness_timeout`, so a peer that is busy or
/// stopped does not end it.
class ControlChannel {
 public:
  using ConnectionId = std::uint64_t;
  /// A connection on which a longer message arrives is closed.
  static constexpr std::size_t kMessageBytesMax = 1 << 20;

  enum class Kind : std::uint8_t {
    opened,
    message,
    closed,     // or never opened; the text is the reason
    wrong_key,  // in place of `closed`
                // These two come from the listener, and are about no connection.
    peer_has_wrong_key,
    complaint,  // a connection could not be accepted
  };
  struct Event {
    Kind kind;
    ConnectionId connection;
    std::string text;
  };

  ControlChannel(Key key, Duration liveness_timeout);
  ControlChannel(const ControlChannel&) = delete;
  ControlChannel& operator=(const ControlChannel&) = delete;
  ~ControlChannel();

  /// Accepts peers that prove the key. An empty `listener` stops that, and leaves the connections
  /// open.
  void set_listener(io::Fd listener);
  /// Ends any earlier dial that is still under way.
  ConnectionId dial(const std::string& address, Duration timeout);
  /// `message` holds no line break. It is dropped if the connection is not open.
  void send(ConnectionId connection, const std::string& message);

  /// Readable while there are events to take.
  int fd() const { return has_events_.get(); }
  std::vector<Event> take_events();

 private:
  void open(ConnectionId connection, std::unique_ptr<TlsStream> stream);
  void receive(ConnectionId connection, std::string& partial, std::string_view bytes);
  void tell(Kind kind, ConnectionId connection, std::string text = {});

  const Key key_;
  const Duration liveness_timeout_;
  const io::Fd has_events_ = io::make_event();
  io::EventLoop loop_;
  std::optional<TlsAcceptor> acceptor_;
  std::optional<Dial> dial_;
  std::map<ConnectionId, std::unique_ptr<TlsStream>> connections_;
  std::vector<Event> events_;
  ConnectionId last_connection_ = 0;
  std::thread thread_;
};

}  // namespace monarch::tls
