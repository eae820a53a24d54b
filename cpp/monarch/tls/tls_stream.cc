#include "monarch/tls/tls_stream.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <utility>
#include <vector>

#include "monarch/base/check.h"
#include "monarch/base/error.h"

namespace monarch::tls {
namespace {

constexpr std::size_t kLengthBytes = 2;  // before a greeting, high byte first
// An empty output buffer that is larger than this is given back.
constexpr std::size_t kIdleOutputBytesMax = 4 * kStreamBatchBytes;

// A greeting written during the handshake has to wait among the small writes.
static_assert(kLengthBytes + kGreetingBytesMax < kTlsRecordBytes);

// Fails harmlessly on a Unix socket.
void set_tcp_option(const io::Watch& socket, int option, int value) {
  setsockopt(socket.fd(), IPPROTO_TCP, option, &value, sizeof value);
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

std::string socket_failure() {
  if (errno == EPIPE) return "the peer closed the connection";
  const std::string reason = std::generic_category().message(errno);
  return "the connection broke: " + reason;
}

}  // namespace

TlsStream::TlsStream(io::EventLoop& loop, io::Watch socket, TlsSession::Role role, const Key& key,
                     OnGreeting on_greeting)
    : socket_(std::move(socket)),
      resume_(loop, [this] { resume(); }),
      on_greeting_(std::move(on_greeting)),
      session_(std::make_unique<TlsSession>(role, key, output_)) {
  set_tcp_option(socket_, TCP_NODELAY, 1);
  // Otherwise the kernel queues megabytes, and a heartbeat waits behind them.
  set_tcp_option(socket_, TCP_NOTSENT_LOWAT, kStreamBatchBytes);
  send_output();
  watch_input();
}

TlsStream::~TlsStream() {
  if (session_) shutdown(socket_.fd(), SHUT_RDWR);
}

TlsStream::Parts TlsStream::take_apart(std::unique_ptr<TlsStream> stream) {
  MONARCH_CHECK(!stream->on_greeting_ && !stream->handlers_);
  stream->flush();
  return {io::Fd::copy_of(stream->socket_.fd()), std::move(stream->session_),
          stream->output_.substr(stream->sent_), std::move(stream->opening_)};
}

void TlsStream::start(Handlers handlers) {
  MONARCH_CHECK(!on_greeting_ && !handlers_);
  handlers_ = std::make_shared<const Handlers>(std::move(handlers));
  resume_.fire_by(Clock::now());
}

// Here and below, a handler is called last, because the stream may not survive it.
void TlsStream::resume() {
  if (!opening_.empty()) {
    resume_.fire_by(Clock::now());
    std::shared_ptr(handlers_)->on_bytes(std::exchange(opening_, {}));
  } else if (input_ended_) {
    std::exchange(handlers_, nullptr)->on_closed(std::string(failure_));
  } else {
    watch_input();
  }
}

// A new request also reports bytes that were already waiting. So one read in each turn is enough,
// and none has to run into EAGAIN.
void TlsStream::watch_input() {
  socket_.when_readable([this] { receive(); });
}

void TlsStream::receive() {
  // Shared by the loop's streams, so that an idle one costs little.
  thread_local std::vector<char> ciphertext(kStreamBatchBytes);
  thread_local std::vector<char> plaintext(kStreamBatchBytes + kTlsRecordBytes);

  const std::size_t size_max = on_greeting_ ? opening_bytes_left_ : kStreamBatchBytes;
  const ssize_t size = recv(socket_.fd(), ciphertext.data(), size_max, MSG_DONTWAIT);
  if (size < 0 && would_block()) return watch_input();
  std::string_view bytes;
  if (size > 0) {
    bytes = session_->decrypt({ciphertext.data(), static_cast<std::size_t>(size)}, plaintext);
    if (on_greeting_) {
      opening_bytes_left_ -= size;
      seal();
    }
    send_output();
  } else {
    break_off(size == 0 ? "the peer closed the connection" : socket_failure());
  }
  input_ended_ = size <= 0 || !session_->failure().empty();

  if (on_greeting_) return take_greeting(bytes);
  if (input_ended_) {
    resume_.fire_by(Clock::now());
  } else {
    watch_input();
  }
  if (!bytes.empty()) std::shared_ptr(handlers_)->on_bytes(bytes);
}

void TlsStream::take_greeting(std::string_view bytes) {
  opening_ += bytes;
  const auto byte = [&](std::size_t index) { return static_cast<unsigned char>(opening_[index]); };
  const std::size_t size = opening_.size() < kLengthBytes ? 0 : byte(0) * 256 + byte(1);
  std::optional<std::string> greeting;
  if (size <= kGreetingBytesMax && opening_.size() >= kLengthBytes + size) {
    greeting = opening_.substr(kLengthBytes, size);
    opening_.erase(0, kLengthBytes + size);
  } else if (size > kGreetingBytesMax || opening_bytes_left_ == 0) {
    break_off("the peer's greeting is too long");
  } else if (!input_ended_) {
    return watch_input();
  }
  std::exchange(on_greeting_, nullptr)(std::move(greeting));
}

void TlsStream::write_greeting(std::string_view greeting) {
  MONARCH_CHECK(greeting.size() <= kGreetingBytesMax);
  write(std::string{static_cast<char>(greeting.size() / 256), static_cast<char>(greeting.size())});
  write(greeting);
}

void TlsStream::write(std::string_view bytes) {
  if (broken_) return;
  batch_bytes_ += bytes.size();
  if (unsealed_.size() + bytes.size() > kTlsRecordBytes) seal();
  if (bytes.size() <= kTlsRecordBytes) unsealed_ += std::exchange(bytes, {});
  // In batches, so that the peer decrypts one while we encrypt the next.
  while (!bytes.empty() && !broken_) {
    const std::string_view batch = bytes.substr(0, kStreamBatchBytes);
    bytes.remove_prefix(batch.size());
    session_->encrypt(batch);
    if (output_.size() - sent_ >= kStreamBatchBytes) send_output();
  }
  if (!has_room()) watch_output();
}

void TlsStream::flush() {
  seal();
  send_output();
}

void TlsStream::seal() {
  if (unsealed_.empty() || !session_->established()) return;
  session_->encrypt(unsealed_);
  unsealed_.clear();
}

void TlsStream::send_output() {
  if (!broken_ && !socket_full_ && !output_.empty()) {
    const ssize_t size =
        send(socket_.fd(), &output_[sent_], output_.size() - sent_, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (size < 0 && !would_block()) return break_off(socket_failure());
    if (size > 0) sent_ += size;
    if (sent_ >= output_.size() / 2) output_.erase(0, std::exchange(sent_, 0));
    socket_full_ = !output_.empty();
    if (socket_full_) {
      watch_output();
    } else if (output_.capacity() > kIdleOutputBytesMax) {
      output_.shrink_to_fit();
    }
  }
  // Only now, so that an alert has gone out and tells the peer why.
  if (!session_->failure().empty()) break_off(session_->failure());
}

void TlsStream::watch_output() {
  if (std::exchange(watching_output_, true)) return;
  socket_.when_writable([this] {
    watching_output_ = false;
    socket_full_ = false;
    send_output();
    batch_bytes_ = output_.size() - sent_;
    if (handlers_ && has_room()) std::shared_ptr(handlers_)->on_room();
  });
}

// The reading side reports it: it gets what the peer had already sent, and then the end.
void TlsStream::break_off(const std::string& reason) {
  if (!std::exchange(broken_, true)) failure_ = reason;
  unsealed_.clear();
  output_.clear();
  sent_ = 0;
  shutdown(socket_.fd(), SHUT_RDWR);
}

}  // namespace monarch::tls
