#include <sys/socket.h>

#include <array>
#include <atomic>
#include <cstring>

#include "monarch/base/check.h"
#include "monarch/base/error.h"
#include "monarch/bulk/pipe.h"

namespace monarch::bulk {
namespace {

constexpr std::size_t kLineBytes = 64;
constexpr std::size_t kCapacity = 6 * (kFrameBytesMax + kLineBytes);

// A frame's header has a cache line to itself.
struct FrameHeader {
  std::uint64_t size;
  std::uint64_t tag;
};
// In place of a size: a frame is never split, and the next did not fit before the ring's end.
constexpr std::uint64_t kWrap = UINT64_MAX;

// This is the part of the shared memory that one end writes.
struct End {
  alignas(kLineBytes) std::atomic<std::uint64_t> written;
  alignas(kLineBytes) std::atomic<std::uint64_t> read;
  alignas(kLineBytes) std::atomic<bool> asleep;
  alignas(kLineBytes) std::array<char, kCapacity> ring;
};

std::size_t room_for(std::size_t size) {
  return kLineBytes + (size + kLineBytes - 1) / kLineBytes * kLineBytes;
}

// This is the pipe between two processes of one host.
class SharedPipe final : public Pipe {
 public:
  SharedPipe(io::Fd socket, const io::Fd& memory, bool dialled)
      : Pipe(std::move(socket)),
        mapping_(memory, 2 * sizeof(End)),
        ours_(reinterpret_cast<End*>(mapping_.data())[dialled ? 0 : 1]),
        theirs_(reinterpret_cast<End*>(mapping_.data())[dialled ? 1 : 0]) {}

  bool try_send(const Frame& frame) override {
    MONARCH_CHECK(frame.bytes.size() <= kFrameBytesMax);
    require_open();
    const std::size_t room = room_for(frame.bytes.size());
    const std::size_t tail = kCapacity - written_ % kCapacity;
    const std::uint64_t start = written_ + (tail < room ? tail : 0);
    if (start + room > writable_) writable_ = theirs_.read.load() + kCapacity;
    if (start + room > writable_) return false;
    if (start != written_) put(written_, {kWrap, 0});
    frame.bytes.copy(put(start, {frame.bytes.size(), frame.tag}), frame.bytes.size());
    ours_.written.store(written_ = start + room);
    wake();
    return true;
  }

  bool flush() override { return true; }

  std::optional<Frame> peek() override {
    if (read_ == readable_) readable_ = theirs_.written.load();
    if (read_ == readable_) {
      require_open();
      return std::nullopt;
    }
    FrameHeader prefix = prefix_at(read_);
    if (prefix.size == kWrap) prefix = prefix_at(read_ += kCapacity - read_ % kCapacity);
    if (prefix.size > kFrameBytesMax || read_ % kCapacity + room_for(prefix.size) > kCapacity) {
      throw Error(Code::protocol, "the peer has corrupted the shared memory");
    }
    peeked_ = room_for(prefix.size);
    return Frame{prefix.tag, {theirs_.ring.data() + read_ % kCapacity + kLineBytes, prefix.size}};
  }

  void pop() override {
    ours_.read.store(read_ += std::exchange(peeked_, 0));
    wake();
  }

  int peer_pid() const override {
    ucred peer{};
    socklen_t size = sizeof peer;
    getsockopt(socket_.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
    return peer.pid;
  }

 private:
  // A sleeper raises its flag and then looks; its peer publishes and then looks at the flag.
  void arm() override { ours_.asleep.store(true); }
  pollfd interest() const override { return {closed_ ? -1 : socket_.get(), POLLIN, 0}; }
  void disarm(short events) override {
    ours_.asleep.store(false);
    if (events == 0) return;
    std::array<char, 64> wakeups{};
    const ssize_t size = recv(socket_.get(), wakeups.data(), wakeups.size(), MSG_DONTWAIT);
    closed_ = size == 0 || (size < 0 && errno != EAGAIN && errno != EINTR);
  }

  void wake() {
    if (theirs_.asleep.load() && theirs_.asleep.exchange(false)) {
      send(socket_.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
  }

  char* put(std::uint64_t position, const FrameHeader& prefix) {
    char* place = &ours_.ring[position % kCapacity];
    std::memcpy(place, &prefix, sizeof prefix);
    return place + kLineBytes;
  }

  FrameHeader prefix_at(std::uint64_t position) const {
    FrameHeader prefix{};
    std::memcpy(&prefix, &theirs_.ring[position % kCapacity], sizeof prefix);
    return prefix;
  }

  void require_open() const {
    if (closed_) throw Error(Code::unreachable, "the peer closed the connection");
  }

  io::Mapping mapping_;
  End& ours_;
  End& theirs_;
  std::uint64_t written_ = 0;
  std::uint64_t read_ = 0;
  // How far each may go, as last seen. Kept here to leave the peer's cache lines alone.
  std::uint64_t writable_ = kCapacity;
  std::uint64_t readable_ = 0;
  std::size_t peeked_ = 0;
  bool closed_ = false;
};

}  // namespace

io::Fd make_pipe_memory() { return io::make_memory("monarch-pipe", 2 * sizeof(End)); }

std::unique_ptr<Pipe> share_pipe(io::Fd socket, const io::Fd& memory, bool dialled) {
  return std::make_unique<SharedPipe>(std::move(socket), memory, dialled);
}

}  // namespace monarch::bulk
