#pragma once

#include <functional>
#include <map>
#include <memory>

#include "monarch/actor/call.h"
#include "monarch/io/connection.h"
#include "monarch/wire/control.h"

namespace monarch {

/// Starts the agent of `host`, which ends with this process. Returns its socket and its pid.
std::pair<io::Fd, int> start_agent(const std::string& program, HostId host);
/// Reads what an agent sends first to a process that it has started, and the black box's memory.
std::pair<control::Welcome, io::Fd> read_welcome(const io::Fd& control);

/// These are a proc's connections to host agents: its own, and those of other controllers whose
/// meshes it has been handed. Use it under the loop's mutex.
class Agents {
 public:
  using OnPacket = std::function<void(control::FromAgent, std::vector<io::Fd>)>;
  /// Gets the `Connection::failure`, which is empty if the agent closed the connection.
  using OnClosed = std::function<void(HostId, const std::string&)>;

  using Notify = std::function<void(Signal)>;

  Agents(io::EventLoop& loop, OnPacket on_packet, OnClosed on_closed, Notify notify);

  void add(HostId host, io::Fd socket, std::vector<io::Fd> with_hello = {});
  bool is_connected(HostId host) const { return connections_.contains(host); }
  /// Connects first if need be. Throws `Error` if that fails.
  void send(HostId host, const control::ToAgent& request, std::vector<io::Fd> fds = {});
  /// Dropped if the agent is gone: it has nothing left to do, and its end is reported anyway.
  void send_if_connected(HostId host, const control::ToAgent& request);
  /// Returns the call for a request that will name `call`. It is done at its `Done`, at `answered`,
  /// or when the agent is gone.
  std::shared_ptr<actor::Call> expect(HostId host, CallId call);
  /// A `body` becomes its reply.
  void answered(CallId call, std::string_view body = {});
  bool awaits_answers() const { return !asked_.empty(); }
  bool flushed() const;
  /// Closes all connections for good, so that later sends throw.
  void close_all();

 private:
  void read(HostId host);

  io::EventLoop& loop_;
  OnPacket on_packet_;
  OnClosed on_closed_;
  Notify notify_;
  std::map<CallId, std::pair<HostId, std::shared_ptr<actor::Call>>> asked_;
  std::map<HostId, std::unique_ptr<io::Connection>> connections_;
  bool closed_ = false;
};

}  // namespace monarch
