#include "monarch/io/connection.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <system_error>

#include "monarch/base/check.h"
#include "monarch/base/error.h"

namespace monarch::io {
namespace {

constexpr Duration kRetryMin = std::chrono::milliseconds(1);
constexpr Duration kRetryMax = std::chrono::milliseconds(100);

struct Prefix {
  std::uint32_t bytes = 0;
  std::uint32_t fds = 0;
};

struct alignas(cmsghdr) Ancillary {
  std::array<char, CMSG_SPACE(kPacketFdsMax * sizeof(int))> space{};
};

std::string framed(const std::string& bytes, std::size_t fds) {
  if (bytes.size() > kPacketBytesMax) {
    throw Error(Code::invalid_argument, "a request to the host agent has ", bytes.size(),
                " bytes, over the limit of ", kPacketBytesMax);
  }
  const Prefix prefix{static_cast<std::uint32_t>(bytes.size()), static_cast<std::uint32_t>(fds)};
  return std::string(reinterpret_cast<const char*>(&prefix), sizeof prefix) + bytes;
}

ssize_t send_with(int socket, std::span<char> bytes, const std::vector<Fd>& fds, int flags) {
  iovec data{bytes.data(), bytes.size()};
  Ancillary ancillary;
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  if (!fds.empty()) {
    const std::size_t size = fds.size() * sizeof(int);
    message.msg_control = ancillary.space.data();
    message.msg_controllen = CMSG_SPACE(size);
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(size);
    for (std::size_t i = 0; i < fds.size(); ++i) {
      const int fd = fds[i].get();
      std::memcpy(CMSG_DATA(header) + (i * sizeof fd), &fd, sizeof fd);
    }
  }
  return TEMP_FAILURE_RETRY(sendmsg(socket, &message, flags | MSG_NOSIGNAL));
}

ssize_t receive_with(int socket, std::span<char> bytes, std::deque<Fd>& fds, int flags) {
  iovec data{bytes.data(), bytes.size()};
  Ancillary ancillary;
  msghdr message{};
  message.msg_iov = &data;
  message.msg_iovlen = 1;
  message.msg_control = ancillary.space.data();
  message.msg_controllen = ancillary.space.size();
  const ssize_t size = TEMP_FAILURE_RETRY(recvmsg(socket, &message, flags | MSG_CMSG_CLOEXEC));
  const cmsghdr* header = size > 0 ? CMSG_FIRSTHDR(&message) : nullptr;
  if (header != nullptr && header->cmsg_type == SCM_RIGHTS) {
    for (std::size_t at = 0; CMSG_LEN(at) < header->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(header) + at, sizeof fd);
      fds.emplace_back(fd);
    }
  }
  return size;
}

std::string read_exactly(int socket, std::size_t size, std::deque<Fd>& fds) {
  std::string bytes(size, '\0');
  for (std::size_t done = 0; done < size;) {
    const ssize_t got = or_throw(receive_with(socket, std::span(bytes).subspan(done), fds, 0),
                                 "read from the host agent");
    if (got == 0) throw Error(Code::system, "the host agent has closed its socket");
    done += static_cast<std::size_t>(got);
  }
  return bytes;
}

Prefix prefix_of(const std::string& bytes) {
  Prefix prefix;
  bytes.copy(reinterpret_cast<char*>(&prefix), sizeof prefix);
  return prefix;
}

}  // namespace

Connection::Connection(EventLoop& loop, Fd socket, std::function<void()> on_readable)
    : loop_(loop), watch_(loop, std::move(socket)), on_readable_(std::move(on_readable)) {
  watch_input();
}

void Connection::watch_input() {
  watch_.when_readable([this, callback = on_readable_] {
    if (!closed_) watch_input();
    callback();
  });
}

void Connection::send(Packet packet) {
  MONARCH_CHECK(packet.fds.size() <= kPacketFdsMax);
  packet.bytes = framed(packet.bytes, packet.fds.size());
  outgoing_.push_back(std::move(packet));
  // The agent passes on descriptors that it has just received, and so has just made room for.
  if (outgoing_.size() == 1 || refused_since_) flush();
}

void Connection::resume() {
  flush();
  if (flushed() && on_flushed_) on_flushed_();
}

// Nothing tells when other sockets' descriptors have been received, so this polls.
bool Connection::await_descriptor_room() {
  const Instant now = Clock::now();
  if (!refused_since_) refused_since_ = now;
  const Duration waited = now - *refused_since_;
  if (waited > kDescriptorRoomTimeout) return false;
  if (!retry_) retry_.emplace(loop_, [this] { resume(); });
  retry_->fire_by(now + std::clamp(waited / 2, kRetryMin, kRetryMax));
  return true;
}

void Connection::flush() {
  while (!outgoing_.empty()) {
    Packet& packet = outgoing_.front();
    const ssize_t size =
        send_with(watch_.fd(), std::span(packet.bytes).subspan(sent_), packet.fds, MSG_DONTWAIT);
    const int error = size < 0 ? errno : 0;
    if (error == ETOOMANYREFS && await_descriptor_room()) return;
    refused_since_.reset();
    if (error == EAGAIN) return watch_.when_writable([this] { resume(); });
    if (error == ETOOMANYREFS) {
      failure_ = text("could not pass descriptors for ", in_seconds(kDescriptorRoomTimeout),
                      " s, because this user has too many in transit (see ulimit -n)");
    } else if (error != 0 && error != EPIPE && error != ECONNRESET) {
      failure_ = "could not write to a socket: " + std::generic_category().message(error);
    }
    if (error != 0) {
      // Nothing may follow a lost packet. What the peer has already written can still be read.
      shutdown(watch_.fd(), SHUT_RDWR);
      outgoing_.clear();
      sent_ = 0;
      return;
    }
    packet.fds.clear();
    sent_ += static_cast<std::size_t>(size);
    if (sent_ < packet.bytes.size()) continue;
    outgoing_.pop_front();
    sent_ = 0;
  }
}

bool Connection::read_some() {
  if (closed_) return false;
  std::array<char, 16384> chunk;  // NOLINT(*-member-init): filled by the read
  const ssize_t size = receive_with(watch_.fd(), chunk, input_fds_, MSG_DONTWAIT);
  if (size > 0) input_.append(chunk.data(), static_cast<std::size_t>(size));
  if (size == 0 || (size < 0 && errno != EAGAIN)) closed_ = true;
  return size > 0;
}

std::optional<Packet> Connection::receive() {
  while (input_.size() < sizeof(Prefix)) {
    if (!read_some()) return {};
  }
  const Prefix prefix = prefix_of(input_);
  // Descriptors come with a packet's first byte, unless this process has run out of them.
  if (prefix.bytes > kPacketBytesMax || prefix.fds > input_fds_.size()) {
    failure_ = prefix.bytes > kPacketBytesMax ? "was sent a packet that is too long"
                                              : "has run out of descriptors (see ulimit -n)";
    close();
    return {};
  }
  while (input_.size() < sizeof prefix + prefix.bytes) {
    if (!read_some()) return {};
  }
  Packet packet{input_.substr(sizeof prefix, prefix.bytes), {}};
  input_.erase(0, sizeof prefix + prefix.bytes);
  for (; packet.fds.size() < prefix.fds; input_fds_.pop_front()) {
    packet.fds.push_back(std::move(input_fds_.front()));
  }
  return packet;
}

void Connection::close() {
  shutdown(watch_.fd(), SHUT_RDWR);
  closed_ = true;
  input_.clear();
}

Packet read_packet(int socket) {
  std::deque<Fd> fds;
  const Prefix prefix = prefix_of(read_exactly(socket, sizeof(Prefix), fds));
  Packet packet{read_exactly(socket, prefix.bytes, fds), {}};
  if (fds.size() != prefix.fds) throw Error(Code::system, "a packet lost its descriptors");
  for (Fd& fd : fds) packet.fds.push_back(std::move(fd));
  return packet;
}

void write_packet(int socket, const std::string& bytes) {
  std::string all = framed(bytes, 0);
  for (std::size_t done = 0; done < all.size();) {
    done += static_cast<std::size_t>(or_throw(
        send_with(socket, std::span(all).subspan(done), {}, 0), "write to the host agent"));
  }
}

std::size_t await_empty_packets(int socket) {
  pollfd input{socket, POLLIN, 0};
  TEMP_FAILURE_RETRY(poll(&input, 1, -1));
  int bytes = 0;
  or_throw(ioctl(socket, FIONREAD, &bytes), "read from the host agent");
  return static_cast<std::size_t>(bytes) / sizeof(Prefix);
}

}  // namespace monarch::io
