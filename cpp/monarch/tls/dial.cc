#include "monarch/tls/dial.h"

#include <netdb.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <deque>
#include <future>
#include <list>
#include <optional>
#include <utility>

#include "monarch/base/check.h"
#include "monarch/base/error.h"
#include "monarch/io/threads.h"

namespace monarch::tls {
namespace {

// How long one of a name's addresses is tried alone, before the next is tried beside it (RFC 8305).
constexpr std::chrono::milliseconds kHeadStart{250};

// Each is the bytes of a `sockaddr`.
using Targets = std::deque<std::string>;

std::string unix_target(std::string_view path) {
  sockaddr_un target{.sun_family = AF_UNIX, .sun_path = {}};
  if (path.size() >= sizeof target.sun_path) {
    throw Error(Code::invalid_argument, "a socket's path may have at most ",
                sizeof target.sun_path - 1, " bytes");
  }
  path.copy(target.sun_path, path.size());
  if (path.starts_with('@')) target.sun_path[0] = '\0';
  return {reinterpret_cast<const char*>(&target), offsetof(sockaddr_un, sun_path) + path.size()};
}

// With `AI_NUMERICHOST` it does not block, and is empty for a name.
Targets resolve(const std::string& host, const std::string& port, int flags) {
  addrinfo hints{};
  hints.ai_flags = flags | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), port.c_str(), &hints, &found); error != 0) {
    if (flags == AI_NUMERICHOST) return {};
    throw Error(Code::system, "cannot look up ", host, ": ", gai_strerror(error));
  }
  Targets targets;
  for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
    targets.emplace_back(reinterpret_cast<const char*>(each->ai_addr), each->ai_addrlen);
  }
  freeaddrinfo(found);
  return targets;
}

// Nothing can interrupt a look-up, so its thread shares no more than the future and `done`.
std::future<Targets> resolve_later(const std::string& host, const std::string& port, io::Fd done) {
  const auto task =
      std::make_shared<std::packaged_task<Targets()>>([=] { return resolve(host, port, 0); });
  std::future<Targets> targets = task->get_future();
  io::start_thread("monarch-lookup", [task, done = std::make_shared<io::Fd>(std::move(done))] {
    (*task)();
    io::raise_event(*done);
  }).detach();
  return targets;
}

}  // namespace

std::pair<std::string, std::string> host_and_port(std::string_view address) {
  const std::size_t colon = address.rfind(':');
  if (address.starts_with("tcp://") && colon > std::strlen("tcp://")) {
    const std::string port(address.substr(colon + 1));
    std::string_view host = address.substr(0, colon).substr(std::strlen("tcp://"));
    if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
    std::uint16_t number = 0;
    const char* end = port.data() + port.size();
    if (std::from_chars(port.data(), end, number).ptr == end && number != 0 && !host.empty()) {
      return {std::string(host), port};
    }
  }
  throw Error(Code::invalid_argument, "an address has the form tcp://host:port or ipc:///path");
}

class Dial::Attempt {
 public:
  Attempt(io::EventLoop& loop, const std::string& address, Key key, std::string greeting,
          Duration timeout, std::function<void(Result)> on_done, const std::string& source)
      : loop_(loop),
        sources_(source.empty() ? Targets() : resolve(source, "0", AI_NUMERICHOST)),
        key_(std::move(key)),
        greeting_(std::move(greeting)),
        timeout_(std::min<Duration>(timeout, std::chrono::years(10))),
        on_done_(std::move(on_done)),
        first_(loop, step([this, address] { find_targets(address); })),
        next_(loop, step([this] { try_next(); })),
        deadline_(loop, step([this] { time_out(); })) {
    first_.fire_by(Clock::now());
    deadline_.fire_by(Clock::now() + timeout_);
  }

 private:
  // A step ends the dial by setting `result_` or by throwing, and so never outlives the dial.
  io::EventLoop::Callback step(io::EventLoop::Callback body) {
    return [this, body = std::move(body)] {
      if (!on_done_) return;
      try {
        body();
      } catch (const std::runtime_error& error) {
        fail(DialError::unreachable, error.what());
      }
      if (!result_) return;
      lookup_.reset();
      sockets_.clear();
      stream_.reset();
      std::exchange(on_done_, nullptr)(std::move(*result_));
    };
  }

  void fail(DialError dial_error, std::string reason) {
    result_ = Result{nullptr, {}, dial_error, std::move(reason)};
  }

  void find_targets(std::string_view address) {
    if (address.starts_with("ipc:///") || address.starts_with("ipc://@")) {
      return try_all({unix_target(address.substr(std::strlen("ipc://")))});
    }
    const auto [host, port] = host_and_port(address);
    Targets numeric = resolve(host, port, AI_NUMERICHOST);
    if (!numeric.empty()) return try_all(std::move(numeric));
    io::Fd done = io::make_event();
    const auto targets = resolve_later(host, port, done.duplicate()).share();
    lookup_.emplace(loop_, std::move(done));
    lookup_->when_readable(step([this, targets] { try_all(targets.get()); }));
  }

  void try_all(Targets targets) {
    lookup_.reset();
    targets_ = std::move(targets);
    head_start_ = std::min<Duration>(kHeadStart, timeout_ / (targets_.size() + 1));
    try_next();
  }

  void try_next() {
    if (stream_) return;
    while (!targets_.empty()) {
      const int error = start_connecting(targets_.front());
      // EAGAIN is a Unix socket's full backlog, which can only be tried again.
      if (error != EAGAIN) targets_.pop_front();
      if (error == 0 || error == EAGAIN) return next_.fire_by(Clock::now() + head_start_);
      // That this machine has no way to one address says less than what became of another.
      if (error_ == 0) error_ = error;
    }
    if (!sockets_.empty()) return;
    const bool nobody = error_ == ECONNREFUSED || error_ == ENOENT;
    if (nobody) return fail(DialError::nobody_listens, "nothing listens there");
    fail(DialError::unreachable, "cannot connect: " + std::generic_category().message(error_));
  }

  int start_connecting(const std::string& target) {
    sockaddr_storage address{};
    std::memcpy(&address, target.data(), target.size());
    io::Fd fd(socket(address.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (!fd) return errno;
    for (const std::string& source : sources_) {
      if (source.size() != target.size()) continue;  // of another family
      if (bind(fd.get(), reinterpret_cast<const sockaddr*>(source.data()), source.size()) != 0)
        return errno;
    }
    if (connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), target.size()) != 0 &&
        errno != EINPROGRESS) {
      return errno;
    }
    const auto socket = sockets_.emplace(sockets_.end(), loop_, std::move(fd));
    socket->when_writable(step([this, socket] { finish_connecting(socket); }));
    return 0;
  }

  void finish_connecting(std::list<io::Watch>::iterator socket) {
    int error = 0;
    socklen_t size = sizeof error;
    or_throw(getsockopt(socket->fd(), SOL_SOCKET, SO_ERROR, &error, &size), "connect");
    if (error != 0) {
      // A worker may well listen on an address that is out of reach, so that outranks a refusal.
      if (!out_of_reach_) error_ = error;
      out_of_reach_ = error_ != ECONNREFUSED;
      sockets_.erase(socket);
      return try_next();
    }
    stream_ = std::make_unique<TlsStream>(
        loop_, std::move(*socket), TlsSession::Role::client, key_,
        [this](const std::optional<std::string>& answer) { step([&] { take(answer); })(); });
    stream_->write_greeting(greeting_);
    sockets_.clear();
  }

  void take(const std::optional<std::string>& answer) {
    if (answer) {
      result_ = Result{std::move(stream_), *answer, {}, {}};
    } else if (stream_->session().wrong_key()) {
      fail(DialError::wrong_key,
           text("the worker has another key than ours, which is ", key_.fingerprint, " from ",
                key_.origin, ": copy that key file to the worker, or set MONARCH_KEY_FILE"));
    } else {
      fail(DialError::unreachable, stream_->failure());
    }
  }

  void time_out() {
    const char* what = "no connection";
    if (lookup_) what = "no answer to the look-up of its name";
    if (stream_) what = "a connection, but no answer";
    fail(DialError::unreachable, text(what, " within ", in_seconds(timeout_), " s"));
  }

  io::EventLoop& loop_;
  Targets sources_;
  Key key_;
  std::string greeting_;
  Duration timeout_;
  Duration head_start_{};
  std::function<void(Result)> on_done_;
  io::Timer first_;
  io::Timer next_;
  io::Timer deadline_;
  std::optional<io::Watch> lookup_;
  Targets targets_;               // not yet tried
  std::list<io::Watch> sockets_;  // connecting
  int error_ = 0;
  bool out_of_reach_ = false;
  std::unique_ptr<TlsStream> stream_;
  std::optional<Result> result_;
};

Dial::Dial(io::EventLoop& loop, const std::string& address, const Key& key, std::string greeting,
           Duration timeout, std::function<void(Result)> on_done, const std::string& source) {
  MONARCH_CHECK(greeting.size() <= kGreetingBytesMax);
  attempt_ = std::make_unique<Attempt>(loop, address, key, std::move(greeting), timeout,
                                       std::move(on_done), source);
}

Dial::~Dial() = default;

}  // namespace monarch::tls
