#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>

#include "monarch/base/buffer.h"
#include "monarch/base/check.h"
#include "monarch/base/error.h"
#include "monarch/bulk/pipe.h"

namespace monarch::bulk {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kReadBytesMax = 2 * kFrameBytesMax;
constexpr Duration kSilenceCheckInterval = 250ms;

struct Prefix {
  std::uint64_t size = 0;
  std::uint64_t tag = 0;
};

// This is the pipe between processes of different hosts.
class EncryptedPipe final : public Pipe {
 public:
  EncryptedPipe(tls::TlsStream::Parts parts, Duration liveness_timeout)
      : Pipe(std::move(parts.socket)),
        liveness_timeout_(liveness_timeout),
        output_(std::move(parts.unsent)),
        session_(std::move(parts.session)),
        early_(std::move(parts.received)) {
    session_->redirect(output_);
    // The probes only make the peer's kernel speak. `is_silent` decides when it is too late.
    const auto interval = static_cast<int>(std::clamp(in_seconds(liveness_timeout) / 5, 1.0, 60.0));
    set_option(SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(IPPROTO_TCP, TCP_KEEPIDLE, interval);
    set_option(IPPROTO_TCP, TCP_KEEPINTVL, interval);
    set_option(IPPROTO_TCP, TCP_KEEPCNT, 127);
    flush_quietly();
  }

  bool try_send(const Frame& frame) override {
    MONARCH_CHECK(frame.bytes.size() <= kFrameBytesMax);
    if (!flush()) return false;
    const Prefix prefix{frame.bytes.size(), frame.tag};
    session_->encrypt({reinterpret_cast<const char*>(&prefix), sizeof prefix});
    if (!frame.bytes.empty()) session_->encrypt(frame.bytes);
    (void)flush();
    return true;
  }

  bool flush() override {
    require_sound();
    if (const int error = flush_quietly()) throw_broken(error);
    wanted_ |= output_.empty() ? 0 : POLLOUT;
    return output_.empty();
  }

  std::optional<Frame> peek() override {
    if (!fill({reinterpret_cast<char*>(&prefix_), sizeof prefix_}, prefix_filled_)) return {};
    if (prefix_.size > kFrameBytesMax)
      throw Error(Code::protocol, "the peer sent too long a frame");
    if (prefix_.size > body_.size()) body_ = Buffer::allocate(prefix_.size);
    if (!fill({body_.data(), prefix_.size}, body_filled_)) return {};
    return Frame{prefix_.tag, {body_.data(), prefix_.size}};
  }

  void pop() override { prefix_filled_ = body_filled_ = 0; }

 private:
  void arm() override { wanted_ = 0; }
  pollfd interest() const override { return {wanted_ == 0 ? -1 : socket_.get(), wanted_, 0}; }
  void disarm(short events) override {
    const Instant now = Clock::now();
    if (events != 0 || now < next_silence_check_) return;
    next_silence_check_ = now + kSilenceCheckInterval;
    silent_ |= is_silent();
  }

  // TCP_USER_TIMEOUT would not do: it also ends a connection whose peer is merely not reading.
  bool is_silent() const {
    tcp_info info{};
    socklen_t size = sizeof info;
    getsockopt(socket_.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
    const std::chrono::milliseconds quiet(
        std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv));
    return (info.tcpi_probes > 1 || info.tcpi_retransmits > 1) && quiet >= liveness_timeout_;
  }

  // Returns an `errno`, or 0.
  int flush_quietly() {
    if (output_.empty()) return 0;
    const ssize_t size =
        send(socket_.get(), &output_[sent_], output_.size() - sent_, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (size < 0) return errno == EAGAIN || errno == EINTR ? 0 : errno;
    sent_ += size;
    if (sent_ == output_.size()) output_.resize(sent_ = 0);
    return 0;
  }

  bool fill(std::span<char> space, std::size_t& filled) {
    while (filled < space.size()) {
      const std::size_t size = early_.copy(&space[filled], space.size() - filled);
      early_.erase(0, size);
      filled += size;
      filled += session_->decrypt_some(input_, space.subspan(filled));
      require_sound();
      if (filled < space.size() && !receive()) return false;
    }
    return true;
  }

  bool receive() {
    if (ciphertext_.size() == 0) ciphertext_ = Buffer::allocate(kReadBytesMax);
    const ssize_t size = recv(socket_.get(), ciphertext_.data(), ciphertext_.size(), MSG_DONTWAIT);
    if (size == 0 || (size < 0 && errno != EAGAIN && errno != EINTR)) {
      throw_broken(size == 0 ? EPIPE : errno);
    }
    wanted_ |= size < 0 ? POLLIN : 0;
    input_ = {ciphertext_.data(), static_cast<std::size_t>(std::max<ssize_t>(size, 0))};
    return size > 0;
  }

  void require_sound() const {
    if (!session_->failure().empty()) throw Error(Code::protocol, session_->failure());
    if (silent_) throw_broken(ETIMEDOUT);
  }

  [[noreturn]] void throw_broken(int error) const {
    if (error == EPIPE) throw Error(Code::unreachable, "the peer closed the connection");
    if (error == ECONNRESET) throw Error(Code::unreachable, "the connection was reset");
    throw Error(Code::timeout, "its host has not answered for ", in_seconds(liveness_timeout_),
                " s");
  }

  void set_option(int level, int option, int value) const {
    setsockopt(socket_.get(), level, option, &value, sizeof value);
  }

  Duration liveness_timeout_;
  std::string output_;
  std::size_t sent_ = 0;  // of `output_`
  std::unique_ptr<tls::TlsSession> session_;
  std::string early_;  // plaintext that came with the greeting
  Buffer ciphertext_;
  std::string_view input_;  // the part of that which is not yet decrypted
  Prefix prefix_;
  Buffer body_;
  std::size_t prefix_filled_ = 0;
  std::size_t body_filled_ = 0;
  short wanted_ = 0;
  Instant next_silence_check_;
  bool silent_ = false;
};

}  // namespace

std::unique_ptr<Pipe> encrypt_pipe(std::unique_ptr<tls::TlsStream> stream,
                                   Duration liveness_timeout) {
  return std::make_unique<EncryptedPipe>(tls::TlsStream::take_apart(std::move(stream)),
                                         liveness_timeout);
}

}  // namespace monarch::bulk
