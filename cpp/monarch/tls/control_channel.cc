#include "monarch/tls/control_channel.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <utility>

#include "monarch/io/threads.h"

namespace monarch {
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

Intercom::Intercom(Key key, Duration liveness_timeout)
    : key_(std::move(key)), liveness_timeout_(liveness_timeout) {
  thread_ = start_thread("monarch-lines", [this] { loop_.run(); });
}

Intercom::~Intercom() {
  loop_.stop();
  thread_.join();
}

void Intercom::set_door(Fd listener) {
  const std::scoped_lock lock(loop_.mutex());
  doorman_.reset();
  if (!listener) return;
  const auto admit = [this](std::unique_ptr<TlsStream> stream, const std::string&) {
    stream->write_greeting("");
    stream->flush();
    open(++last_line_, std::move(stream));
  };
  doorman_.emplace(loop_, std::move(listener), key_, admit,
                   [this](const std::string& line) { tell(Kind::complaint, 0, line); });
}

Intercom::Line Intercom::dial(const std::string& address, Duration timeout) {
  const std::scoped_lock lock(loop_.mutex());
  const Line line = ++last_line_;
  dial_.emplace(loop_, address, key_, "", timeout, [this, line](Dial::Result result) {
    if (result.stream) return open(line, std::move(result.stream));
    const bool wrong_key = result.trouble == Dial::Trouble::wrong_key;
    tell(wrong_key ? Kind::wrong_key : Kind::closed, line, std::move(result.reason));
  });
  return line;
}

void Intercom::send(Line line, const std::string& message) {
  const std::scoped_lock lock(loop_.mutex());
  const auto found = lines_.find(line);
  if (found == lines_.end()) return;
  found->second->write(message + '\n');
  found->second->flush();
}

std::vector<Intercom::News> Intercom::take_news() {
  const std::scoped_lock lock(loop_.mutex());
  clear_event(has_news_);
  return std::exchange(news_, {});
}

void Intercom::open(Line line, std::unique_ptr<TlsStream> stream) {
  end_when_silent(stream->fd(), liveness_timeout_);
  const auto partial = std::make_shared<std::string>();
  stream->start({[this, line, partial](std::string_view bytes) { receive(line, *partial, bytes); },
                 [] {},
                 [this, line](const std::string& reason) {
                   tell(Kind::closed, line, reason);
                   lines_.erase(line);
                 }});
  lines_[line] = std::move(stream);
  tell(Kind::opened, line);
}

void Intercom::receive(Line line, std::string& partial, std::string_view bytes) {
  partial += bytes;
  for (auto end = partial.find('\n'); end != std::string::npos; end = partial.find('\n')) {
    tell(Kind::message, line, partial.substr(0, end));
    partial.erase(0, end + 1);
  }
  if (partial.size() <= kMessageBytesMax) return;
  tell(Kind::closed, line, "it sent a message that is too long");
  lines_.erase(line);
}

void Intercom::tell(Kind kind, Line line, std::string text) {
  news_.push_back({kind, line, std::move(text)});
  raise_event(has_news_);
}

}  // namespace monarch
