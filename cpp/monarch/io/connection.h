#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "monarch/io/event_loop.h"

namespace monarch::io {

/// A packet is some bytes, and the descriptors that travel with them.
struct Packet {
  std::string bytes;
  std::vector<Fd> fds;
};

/// A longer packet closes the connection.
inline constexpr std::size_t kPacketBytesMax = 1U << 30U;
inline constexpr std::size_t kPacketFdsMax = 4;
/// The kernel lets a user other than root have only `ulimit -n` descriptors that are sent and not
/// yet received. A packet waits for room there, and closes the connection after this long.
inline constexpr Duration kDescriptorRoomTimeout = std::chrono::seconds(120);

/// A connection carries whole packets over a Unix socket. It never blocks. Use it under the loop's
/// mutex.
class Connection {
 public:
  /// `on_readable` should call `receive` until that is empty, and then look at `closed`.
  /// It may destroy the connection.
  Connection(EventLoop& loop, Fd socket, std::function<void()> on_readable);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  /// Queues what the socket does not take. Drops the packet if the peer is gone.
  void send(Packet packet);
  std::optional<Packet> receive();
  int fd() const { return watch_.fd(); }
  bool closed() const { return closed_; }
  /// Why it closed by itself, as a sentence about this process without its subject, or empty.
  const std::string& failure() const { return failure_; }
  bool flushed() const { return outgoing_.empty(); }
  /// Calls back whenever a queue that had built up is empty again.
  void on_flushed(std::function<void()> callback) { on_flushed_ = std::move(callback); }
  /// Ends the connection for the peer even if a forked child holds a copy of the socket.
  void close();

 private:
  void watch_input();
  void flush();
  void resume();
  bool await_descriptor_room();
  bool read_some();

  EventLoop& loop_;
  Watch watch_;
  std::optional<Timer> retry_;
  std::optional<Instant> refused_since_;  // the first outgoing packet's descriptors
  std::function<void()> on_readable_;
  std::function<void()> on_flushed_;
  std::deque<Packet> outgoing_;
  std::size_t sent_ = 0;  // of the first outgoing packet
  std::string input_;
  std::deque<Fd> input_fds_;
  bool closed_ = false;
  std::string failure_;
};

/// Blocking forms, for a thread without an event loop. They throw if the peer has closed.
Packet read_packet(int socket);
void write_packet(int socket, const std::string& bytes);
/// Waits for packets that have no bytes. Takes none, and returns how many there are: 0 if the peer
/// has closed the socket.
std::size_t await_empty_packets(int socket);

}  // namespace monarch::io
