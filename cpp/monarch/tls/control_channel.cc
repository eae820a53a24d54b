#include "monarch/tls/control_channel.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "monarch/io/threads.h"

namespace monarch::tls {
namespace {

void end_when_silent(int socket, Duration timeout) {
  const auto set = [socket](int level, int name, int value) {
    setsockopt(socket, level, name, &value, sizeof value);
  };
  const double timeout_s = std::min(in_seconds(timeout), 1e6);
  const auto interval_s = static_cast<int>(std::clamp(timeout_s / 5, 1.0, 60.0));
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, interval_s);
  set(IPPROTO_TCP, TCP_KEEPINTVL, interval_s);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(timeout_s * 1000));
}

}  // namespace

ControlChannel::ControlChannel(Key key, Duration liveness_timeout)
    : key_(std::move(key)), liveness_timeout_(liveness_timeout) {
  thread_ = io::start_thread("monarch-control", [this] { loop_.run(); });
}

ControlChannel::~ControlChannel() {
  loop_.stop();
  thread_.join();
}

void ControlChannel::set_listener(io::Fd listener) {
  const std::scoped_lock lock(loop_.mutex());
  acceptor_.reset();
  if (!listener) return;
  const auto admit = [this](std::unique_ptr<TlsStream> stream, const std::string&) {
    stream->write_greeting("");
    stream->flush();
    open(++last_connection_, std::move(stream));
  };
  acceptor_.emplace(
      loop_, std::move(listener), key_, admit, [this](const TlsAcceptor::Warning& warning) {
        tell(warning.is_wrong_key ? Kind::peer_has_wrong_key : Kind::complaint, 0, warning.text);
      });
}

ControlChannel::ConnectionId ControlChannel::dial(const std::string& address, Duration timeout) {
  const std::scoped_lock lock(loop_.mutex());
  const ConnectionId connection = ++last_connection_;
  dial_.emplace(loop_, address, key_, "", timeout, [this, connection](Dial::Result result) {
    if (result.stream) return open(connection, std::move(result.stream));
    const bool wrong_key = result.dial_error == Dial::DialError::wrong_key;
    tell(wrong_key ? Kind::wrong_key : Kind::closed, connection, std::move(result.reason));
  });
  return connection;
}

void ControlChannel::send(ConnectionId connection, const std::string& message) {
  const std::scoped_lock lock(loop_.mutex());
  const auto found = connections_.find(connection);
  if (found == connections_.end()) return;
  found->second->write(message + '\n');
  found->second->flush();
}

std::vector<ControlChannel::Event> ControlChannel::take_events() {
  const std::scoped_lock lock(loop_.mutex());
  io::clear_event(has_events_);
  return std::exchange(events_, {});
}

void ControlChannel::open(ConnectionId connection, std::unique_ptr<TlsStream> stream) {
  end_when_silent(stream->fd(), liveness_timeout_);
  const auto partial = std::make_shared<std::string>();
  stream->start({[this, connection, partial](std::string_view bytes) {
                   receive(connection, *partial, bytes);
                 },
                 [] {},
                 [this, connection](const std::string& reason) {
                   tell(Kind::closed, connection, reason);
                   connections_.erase(connection);
                 }});
  connections_[connection] = std::move(stream);
  tell(Kind::opened, connection);
}

void ControlChannel::receive(ConnectionId connection, std::string& partial,
                             std::string_view bytes) {
  partial += bytes;
  for (auto end = partial.find('\n'); end != std::string::npos; end = partial.find('\n')) {
    tell(Kind::message, connection, partial.substr(0, end));
    partial.erase(0, end + 1);
  }
  if (partial.size() <= kMessageBytesMax) return;
  tell(Kind::closed, connection, "it sent a message that is too long");
  connections_.erase(connection);
}

void ControlChannel::tell(Kind kind, ConnectionId connection, std::string text) {
  events_.push_back({kind, connection, std::move(text)});
  io::raise_event(has_events_);
}

}  // namespace monarch::tls
