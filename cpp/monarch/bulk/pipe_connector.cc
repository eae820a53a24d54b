#include "monarch/bulk/pipe_connector.h"

#include "monarch/io/addresses.h"
#include "monarch/io/process.h"
#include "monarch/wire/codec.h"

namespace monarch::bulk {
namespace {

constexpr std::string_view kLocalScheme = "ipc://@";

std::string versioned(const std::string& greeting = {}) { return encode(kWireVersion) + greeting; }

std::string unversioned(std::string_view bytes) {
  const auto version = Reader(bytes).get<std::uint32_t>();
  if (version == kWireVersion) return std::string(bytes.substr(sizeof version));
  throw Error(Code::protocol, "it speaks version ", version, " of the protocol, and this process ",
              kWireVersion, ": use the same monarch-cpp everywhere");
}

}  // namespace

PipeConnector::PipeConnector(OnAccepted on_accepted)
    : on_accepted_(std::move(on_accepted)),
      local_address_(text(kLocalScheme, "monarch-data-", io::random_number())),
      listener_(loop_, io::listen_local(local_address_.substr(kLocalScheme.size()))),
      not_inherited_(listener_.fd()),
      accept_again_(loop_, [this] { listener_.when_readable([this] { accept(); }); }),
      requests_watch_(loop_, requested_.duplicate()) {
  io::allow_many_descriptors();
  listener_.when_readable([this] { accept(); });
  requests_watch_.when_readable([this] { take_requests(); });
  thread_ = io::start_thread("monarch-pipes", [this] { loop_.run(); });
}

PipeConnector::~PipeConnector() {
  loop_.stop();
  thread_.join();
}

void PipeConnector::accept() {
  io::Fd socket = io::accept_local(listener_.fd());
  // Without a descriptor to spare the listener stays readable, and to watch it at once would spin.
  accept_again_.fire_by(Clock::now() + std::chrono::milliseconds(socket ? 0 : 10));
  if (!socket) return;
  const auto incoming = attempts_.emplace(attempts_.end());
  incoming->connection.emplace(loop_, std::move(socket), [this, incoming] { greet(incoming); });
}

// A peer that cannot be accepted sees its connection close.
void PipeConnector::greet(Attempts::iterator incoming) {
  const std::optional<io::Packet> packet = incoming->connection->receive();
  if (!packet && !incoming->connection->closed()) return;
  try {
    if (packet && packet->fds.size() == 1) {
      auto pipe = share_pipe(io::Fd::copy_of(incoming->connection->fd()), packet->fds[0], false);
      incoming->connection->send({versioned()});
      on_accepted_(unversioned(packet->bytes), std::move(pipe));
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): see above
  }
  attempts_.erase(incoming);
}

std::string PipeConnector::listen(const std::string& address, const Network& network) {
  const std::scoped_lock lock(loop_.mutex());
  if (const auto known = tcp_listeners_.find(address); known != tcp_listeners_.end())
    return known->second.address;
  const auto admit = [this, network](std::unique_ptr<tls::TlsStream> stream,
                                     const std::string& bytes) {
    stream->write_greeting(versioned());
    try {
      auto pipe = encrypt_pipe(std::move(stream), network.liveness_timeout);
      on_accepted_(unversioned(bytes), std::move(pipe));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): as in `greet`
    }
  };
  auto [listener, dialled] = io::listen_at(address);
  const int fd = listener.get();
  TcpListener& tcp_listener = tcp_listeners_[address];
  tcp_listener.acceptor.emplace(loop_, std::move(listener), network.key, admit,
                                [](const auto& /*warning*/) {});
  tcp_listener.not_inherited.emplace(fd);
  return tcp_listener.address = dialled;
}

void PipeConnector::dial(std::string address, std::string greeting, const Network& network,
                         Duration timeout, OnDialled on_dialled) {
  const std::scoped_lock lock(requests_mutex_);
  requests_.push_back(
      {std::move(address), std::move(greeting), network, timeout, std::move(on_dialled)});
  io::raise_event(requested_);
}

void PipeConnector::take_requests() {
  io::clear_event(requested_);
  requests_watch_.when_readable([this] { take_requests(); });
  std::unique_lock lock(requests_mutex_);
  std::vector<Request> requests = std::exchange(requests_, {});
  lock.unlock();
  for (Request& request : requests) {
    const auto attempt = attempts_.emplace(attempts_.end());
    attempt->request = std::move(request);
    try {
      start(attempt);
    } catch (const Error& error) {
      finish(attempt, [&]() -> std::unique_ptr<Pipe> { throw error; });
    }
  }
}

void PipeConnector::start(Attempts::iterator attempt) {
  const Request& request = attempt->request;
  if (!request.address.starts_with(kLocalScheme)) {
    const auto dialled = [this, attempt](tls::Dial::Result result) {
      finish(attempt, [&] {
        if (!result.stream) throw Error(Code::unreachable, result.reason);
        unversioned(result.answer);
        return encrypt_pipe(std::move(result.stream), attempt->request.network.liveness_timeout);
      });
    };
    attempt->dial.emplace(loop_, request.address, request.network.key, versioned(request.greeting),
                          request.timeout, dialled, request.network.source);
    return;
  }
  attempt->memory = make_pipe_memory();
  io::Fd socket = io::connect_local(request.address.substr(kLocalScheme.size()));
  attempt->connection.emplace(loop_, std::move(socket), [this, attempt] {
    const std::optional<io::Packet> answer = attempt->connection->receive();
    if (!answer && !attempt->connection->closed()) return;
    finish(attempt, [&] {
      if (!answer) throw Error(Code::unreachable, "the peer closed the connection");
      unversioned(answer->bytes);
      return share_pipe(io::Fd::copy_of(attempt->connection->fd()), attempt->memory, true);
    });
  });
  io::Packet packet{versioned(request.greeting)};
  packet.fds.push_back(attempt->memory.duplicate());
  attempt->connection->send(std::move(packet));
  attempt->deadline.emplace(loop_, [this, attempt] {
    finish(attempt, [&]() -> std::unique_ptr<Pipe> {
      throw Error(Code::timeout, "no answer within ", in_seconds(attempt->request.timeout), " s");
    });
  });
  attempt->deadline->fire_by(Clock::now() + request.timeout);
}

void PipeConnector::finish(Attempts::iterator attempt,
                           const std::function<std::unique_ptr<Pipe>()>& make) {
  std::unique_ptr<Pipe> pipe;
  std::string reason;
  try {
    pipe = make();
  } catch (const Error& error) {
    reason = error.what();
  }
  const OnDialled on_dialled = std::move(attempt->request.on_dialled);
  attempts_.erase(attempt);
  on_dialled(std::move(pipe), reason);
}

}  // namespace monarch::bulk
