#include "monarch/tls/tls_acceptor.h"

#include <fcntl.h>
#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <utility>

#include "monarch/base/error.h"

namespace monarch::tls {
namespace {

// Far below `kHandshakesMax`, so that a connection is heard several times before it can be evicted.
constexpr std::size_t kAcceptsPerTurnMax = 16;
constexpr std::chrono::milliseconds kAcceptPause{100};
constexpr std::chrono::seconds kWarningInterval{5};

std::string name_of(const sockaddr_storage& address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  const bool named = address.ss_family != AF_UNIX &&
                     getnameinfo(reinterpret_cast<const sockaddr*>(&address), size, host.data(),
                                 host.size(), nullptr, 0, NI_NUMERICHOST) == 0;
  return named ? host.data() : "a process on this machine";
}

}  // namespace

TlsAcceptor::TlsAcceptor(io::EventLoop& loop, io::Fd listener, Key key, OnAccepted on_accepted,
                         OnWarning on_warning, Duration handshake_timeout)
    : loop_(loop),
      listener_(loop, std::move(listener)),
      key_(std::move(key)),
      on_accepted_(std::move(on_accepted)),
      on_warning_(std::move(on_warning)),
      handshake_timeout_(handshake_timeout),
      expiry_(loop, [this] { expire(); }),
      pause_(loop, [this] { watch_listener(); }) {
  or_throw(fcntl(listener_.fd(), F_SETFL, O_NONBLOCK), "listen without blocking");
  watch_listener();
}

void TlsAcceptor::watch_listener() {
  listener_.when_readable([this] { accept_some(); });
}

void TlsAcceptor::accept_some() {
  for (std::size_t count = 0; count < kAcceptsPerTurnMax; ++count) {
    sockaddr_storage address{};
    socklen_t size = sizeof address;
    io::Fd socket(accept4(listener_.fd(), reinterpret_cast<sockaddr*>(&address), &size,
                          SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (socket) {
      try {
        receive(std::move(socket), name_of(address, size));
      } catch (const std::runtime_error& error) {
        return pause(error.what());
      }
    } else if (count > 0 || errno == EAGAIN || errno == ECONNABORTED || errno == EINTR) {
      // Descriptors run out even if nobody waits, and only the first try knows that somebody does.
      break;
    } else if ((errno == EMFILE || errno == ENFILE) && !handshakes_.empty()) {
      evict();
    } else {
      return pause(std::generic_category().message(errno));
    }
  }
  watch_listener();
}

void TlsAcceptor::receive(io::Fd socket, std::string address) {
  Handshakes one(1);
  const auto handshake = one.begin();
  handshake->address = std::move(address);
  handshake->deadline = Clock::now() + handshake_timeout_;
  handshake->stream = std::make_unique<TlsStream>(
      loop_, io::Watch(loop_, std::move(socket)), TlsSession::Role::server, key_,
      [this, handshake](auto greeting) { decide(handshake, std::move(greeting)); });
  if (handshakes_.size() == kHandshakesMax) evict();
  handshakes_.splice(handshakes_.end(), one);
  expiry_.fire_by(handshake->deadline);
}

void TlsAcceptor::decide(Handshakes::iterator handshake, std::optional<std::string> greeting) {
  Handshake leaving = std::move(*handshake);
  handshakes_.erase(handshake);
  // A copy, because the callback may destroy the acceptor.
  if (greeting) return OnAccepted(on_accepted_)(std::move(leaving.stream), std::move(*greeting));
  if (!leaving.stream->session().wrong_key()) return;
  warn({text("refused ", leaving.address, ", which has another key than ours, ", key_.fingerprint,
             " from ", key_.origin),
        true});
}

// Those who have not shown the key go first. The newer half is spared, or else a flood that replays
// somebody's first message would evict each new connection before it had sent anything.
void TlsAcceptor::evict() {
  const auto newer = std::next(handshakes_.begin(), std::ssize(handshakes_) / 2);
  const auto stranger = std::find_if(handshakes_.begin(), newer, [](const Handshake& handshake) {
    return !handshake.stream->session().key_seen();
  });
  handshakes_.erase(stranger != newer ? stranger : handshakes_.begin());
}

void TlsAcceptor::expire() {
  while (!handshakes_.empty() && handshakes_.front().deadline <= Clock::now())
    handshakes_.pop_front();
  if (!handshakes_.empty()) expiry_.fire_by(handshakes_.front().deadline);
}

// The listener stays readable, so to watch it again at once would spin.
void TlsAcceptor::pause(const std::string& reason) {
  pause_.fire_by(Clock::now() + kAcceptPause);
  warn({"cannot accept a connection: " + reason});
}

void TlsAcceptor::warn(const Warning& warning) {
  if (Clock::now() < quiet_until_) return;
  quiet_until_ = Clock::now() + kWarningInterval;
  const OnWarning callback = on_warning_;
  callback(warning);
}

}  // namespace monarch::tls
