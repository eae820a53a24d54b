#include "monarch/mesh/agents.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "monarch/io/process.h"
#include "monarch/wire/codec.h"

namespace monarch {

std::pair<io::Fd, int> start_agent(const std::string& program, HostId host) {
  auto [ours, theirs] = io::socket_pair();
  const pid_t agent = io::start_process(
      {.program = program,
       .arguments = {program, "agent", text(static_cast<std::uint64_t>(host)), text(getpid())},
       .environment = io::environment_variables(),
       .directory = "/"},
      theirs);
  return {std::move(ours), agent};
}

std::pair<control::Welcome, io::Fd> read_welcome(const io::Fd& control) {
  fcntl(control.get(), F_SETFD, FD_CLOEXEC);
  io::Packet packet = io::read_packet(control.get());
  if (const auto version = Reader(packet.bytes).get<std::uint32_t>(); version != kWireVersion) {
    throw Error(Code::protocol, "this proc speaks version ", kWireVersion,
                " of the protocol and its host agent ", version, ": install the same monarch-cpp");
  }
  return {decode<control::Welcome>(packet.bytes), std::move(packet.fds.at(0))};
}

Agents::Agents(io::EventLoop& loop, OnPacket on_packet, OnClosed on_closed, Notify notify)
    : loop_(loop),
      on_packet_(std::move(on_packet)),
      on_closed_(std::move(on_closed)),
      notify_(std::move(notify)) {}

void Agents::add(HostId host, io::Fd socket, std::vector<io::Fd> with_hello) {
  connections_[host] =
      std::make_unique<io::Connection>(loop_, std::move(socket), [this, host] { read(host); });
  send(host, control::Hello{kWireVersion}, std::move(with_hello));
}

void Agents::send(HostId host, const control::ToAgent& request, std::vector<io::Fd> fds) {
  if (closed_) throw Error(Code::unreachable, "the runtime has shut down");
  if (!connections_.contains(host)) {
    try {
      add(host, io::connect_local(control::socket_name(host)));
    } catch (const Error& error) {
      throw Error(Code::unreachable, "its controller has ended or is on another machine (",
                  error.what(), ")");
    }
  }
  connections_.at(host)->send({encode(request), std::move(fds)});
}

void Agents::send_if_connected(HostId host, const control::ToAgent& request) {
  if (is_connected(host)) send(host, request);
}

std::shared_ptr<actor::Call> Agents::expect(HostId host, CallId call) {
  auto pending =
      std::make_shared<actor::Call>(actor::Call{.id = call, .done = !is_connected(host)});
  if (!pending->done) asked_[call] = {host, pending};
  return pending;
}

void Agents::answered(CallId call, std::string_view body) {
  const auto entry = asked_.extract(call);
  if (!entry) return;
  if (!body.empty()) entry.mapped().second->replies.push_back({.body = Buffer::copy_of(body)});
  entry.mapped().second->done = true;
  notify_(signal_of(call));
}

void Agents::read(HostId host) {
  io::Connection& connection = *connections_.at(host);
  while (auto packet = connection.receive()) {
    try {
      on_packet_(decode<control::FromAgent>(packet->bytes), std::move(packet->fds));
    } catch (const Error&) {
      connection.close();
    }
  }
  if (!connection.closed()) return;
  const std::string failure = connection.failure();
  connections_.erase(host);
  for (const auto& [call, asked] : std::map(asked_)) {
    if (asked.first == host) answered(call);
  }
  on_closed_(host, failure);
}

bool Agents::flushed() const {
  return std::ranges::all_of(connections_,
                             [](const auto& entry) { return entry.second->flushed(); });
}

void Agents::close_all() {
  closed_ = true;
  while (!asked_.empty()) answered(asked_.begin()->first);
  for (const auto& [host, connection] : std::exchange(connections_, {})) connection->close();
}

}  // namespace monarch
