#include "monarch/tls/tls_acceptor.h"

#include <fcntl.h>
#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <utility>

#include "monarch/base/error.h"

namespace monarch {
namespace {

// Far below `kVisitorsMax`, so that a visitor is heard several times before it can be evicted.
constexpr std::size_t kAcceptsPerTurnMax = 16;
constexpr std::chrono::milliseconds kAcceptPause{100};
constexpr std::chrono::seconds kComplaintInterval{5};

std::string name_of(const sockaddr_storage& address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  const bool named = address.ss_family != AF_UNIX &&
                     getnameinfo(reinterpret_cast<const sockaddr*>(&address), size, host.data(),
                                 host.size(), nullptr, 0, NI_NUMERICHOST) == 0;
  return named ? host.data() : "a process on this machine";
}

}  // namespace

Doorman::Doorman(EventLoop& loop, Fd listener, Key key, OnGuest on_guest, Complain complain,
                 Duration handshake_timeout)
    : loop_(loop),
      listener_(loop, std::move(listener)),
      key_(std::move(key)),
      on_guest_(std::move(on_guest)),
      complain_(std::move(complain)),
      handshake_timeout_(handshake_timeout),
      expiry_(loop, [this] { expire(); }),
      pause_(loop, [this] { watch_listener(); }) {
  or_throw(fcntl(listener_.fd(), F_SETFL, O_NONBLOCK), "listen without blocking");
  watch_listener();
}

void Doorman::watch_listener() {
  listener_.when_readable([this] { accept_some(); });
}

void Doorman::accept_some() {
  for (std::size_t count = 0; count < kAcceptsPerTurnMax; ++count) {
    sockaddr_storage address{};
    socklen_t size = sizeof address;
    Fd socket(accept4(listener_.fd(), reinterpret_cast<sockaddr*>(&address), &size,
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
    } else if ((errno == EMFILE || errno == ENFILE) && !visitors_.empty()) {
      evict();
    } else {
      return pause(std::generic_category().message(errno));
    }
  }
  watch_listener();
}

void Doorman::receive(Fd socket, std::string address) {
  Visitors one(1);
  const auto visitor = one.begin();
  visitor->address = std::move(address);
  visitor->deadline = Clock::now() + handshake_timeout_;
  visitor->stream = std::make_unique<TlsStream>(
      loop_, Watch(loop_, std::move(socket)), TlsSession::Role::server, key_,
      [this, visitor](auto greeting) { decide(visitor, std::move(greeting)); });
  if (visitors_.size() == kVisitorsMax) evict();
  visitors_.splice(visitors_.end(), one);
  expiry_.fire_by(visitor->deadline);
}

void Doorman::decide(Visitors::iterator visitor, std::optional<std::string> greeting) {
  Visitor leaving = std::move(*visitor);
  visitors_.erase(visitor);
  // A copy, because the callback may destroy the doorman.
  if (greeting) return OnGuest(on_guest_)(std::move(leaving.stream), std::move(*greeting));
  if (!leaving.stream->session().wrong_key()) return;
  complain(text("refused ", leaving.address, ", which has another key than ours, ",
                key_.fingerprint, " from ", key_.origin,
                ": copy the controller's key file to this machine, or set MONARCH_KEY_FILE"));
}

// Those who have not shown the key go first. The newer half is spared, or else a flood that replays
// somebody's first message would push out each newcomer before it had spoken.
void Doorman::evict() {
  const auto newer = std::next(visitors_.begin(), std::ssize(visitors_) / 2);
  const auto stranger = std::find_if(visitors_.begin(), newer, [](const Visitor& visitor) {
    return !visitor.stream->session().key_seen();
  });
  visitors_.erase(stranger != newer ? stranger : visitors_.begin());
}

void Doorman::expire() {
  while (!visitors_.empty() && visitors_.front().deadline <= Clock::now()) visitors_.pop_front();
  if (!visitors_.empty()) expiry_.fire_by(visitors_.front().deadline);
}

// The listener stays readable, so to watch it again at once would spin.
void Doorman::pause(const std::string& reason) {
  pause_.fire_by(Clock::now() + kAcceptPause);
  complain("cannot accept a connection: " + reason);
}

void Doorman::complain(const std::string& line) {
  if (Clock::now() < quiet_until_) return;
  quiet_until_ = Clock::now() + kComplaintInterval;
  const Complain callback = complain_;
  callback(line);
}

}  // namespace monarch
