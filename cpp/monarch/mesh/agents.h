#pragma once

#include <functional>
#include <map>
#include <memory>

#include "monarch/io/connection.h"
#include "monarch/wire/control.h"

namespace monarch {

/// A proc's connections to host agents: its own, and those of other controllers whose meshes it has
/// been handed. Use it under the loop's mutex.
class Agents {
 public:
  using OnPacket = std::function<void(control::FromAgent, std::vector<Fd>)>;
  using OnClosed = std::function<void(HostId)>;

  Agents(EventLoop& loop, OnPacket on_packet, OnClosed on_closed);

  void add(HostId host, Fd socket, std::vector<Fd> with_hello = {});
  bool is_connected(HostId host) const { return connections_.contains(host); }
  /// Connects first if need be. Throws `Error` if that fails.
  void send(HostId host, const control::ToAgent& request, std::vector<Fd> fds = {});
  bool flushed() const;
  /// For good: later sends throw.
  void close_all();

 private:
  void read(HostId host);

  EventLoop& loop_;
  OnPacket on_packet_;
  OnClosed on_closed_;
  std::map<HostId, std::unique_ptr<Connection>> connections_;
  bool closed_ = false;
};

}  // namespace monarch
