#pragma once

#include <poll.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

#include "monarch/io/fd.h"
#include "monarch/io/threads.h"
#include "monarch/tls/tls_stream.h"

// Pipes carry tensors straight from one process to another, and pass no gateway.
namespace monarch::bulk {

/// Small enough that a few frames stay in a core's own cache.
/// With its TLS records, a frame fits in two of the kernel's 64 KiB packets. A third costs 30%.
inline constexpr std::size_t kFrameBytesMax = 124U << 10U;

/// A frame is one message on a pipe.
struct Frame {
  std::uint64_t tag = 0;
  std::string_view bytes;  // aligned for any number
};

/// A pipe carries frames in order, both ways. It never blocks: `Waiter` does that. One thread at a
/// time.
///
/// When the peer has gone, and its last frames have been taken, the methods throw `Error`: with
/// `timeout` if its host fell silent, and else with `unreachable`.
class Pipe {
 public:
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  virtual ~Pipe() = default;

  /// Takes a copy of all of it, or of none.
  [[nodiscard]] virtual bool try_send(const Frame& frame) = 0;
  /// True when what was sent would arrive even if this process ended.
  [[nodiscard]] virtual bool flush() = 0;
  /// The next frame, which is valid until `pop`.
  virtual std::optional<Frame> peek() = 0;
  virtual void pop() = 0;

  /// The process at the far end if it is on this host and visible, or else 0.
  virtual int peer_pid() const { return 0; }

 protected:
  explicit Pipe(io::Fd socket) : socket_(std::move(socket)), not_inherited_(socket_.get()) {}

  io::Fd socket_;

 private:
  friend class Waiter;

  // Between `arm` and `interest`, whatever is tried in vain is noted as a reason to wake.
  virtual void arm() = 0;
  virtual pollfd interest() const = 0;
  virtual void disarm(short events) = 0;

  io::NotInherited not_inherited_;
};

/// Makes the memory that both ends give to `share_pipe`.
io::Fd make_pipe_memory();
/// Makes a pipe of two rings in `memory`. The Unix socket carries only wake-ups, and shows the
/// peer's end.
std::unique_ptr<Pipe> share_pipe(io::Fd socket, const io::Fd& memory, bool dialled);
/// Makes a pipe of a TLS stream. It ends when the peer's kernel has not answered for
/// `liveness_timeout`. A process that is busy, stopped or not reading does not end it.
std::unique_ptr<Pipe> encrypt_pipe(std::unique_ptr<tls::TlsStream> stream,
                                   Duration liveness_timeout);

}  // namespace monarch::bulk
