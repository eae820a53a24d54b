#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "monarch/transport/link.h"

namespace monarch::transport {

/// The local network is one proc's links to the others on its host. Messages to one peer arrive
/// once and in order. Use it under the loop's mutex. Only `drain` and `drop` deliver, so `send`
/// never calls back in.
class LocalNetwork {
 public:
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void deliver(const ProcId& from, Message message) = 0;
    /// Must get `link` to `to`'s `accept`, and later call `drop` if `to` ends.
    virtual void dial(const ProcId& to, std::vector<io::Fd> link) = 0;
    /// The peer has closed its link, as it does when it dies.
    virtual void hung_up(const ProcId& peer) = 0;
    /// The link is unusable. Must call `drop`, but not before returning.
    virtual void broken(const ProcId& peer, const std::string& reason) = 0;
  };

  LocalNetwork(io::EventLoop& loop, ProcId self, Listener& listener);

  void send(const ProcId& to, Message message);
  void accept(const ProcId& from, std::vector<io::Fd> link);
  /// Delivers what has arrived. Costs one load if nothing has.
  void drain();
  /// Delivers the last whole messages from `proc`, then forgets it.
  void drop(const ProcId& proc);
  /// Drops every peer, or every one on `host`, and returns them.
  std::vector<ProcId> drop_all(std::optional<HostId> host);
  bool flushed() const;
  /// Gives back the pool's idle segments. Returns true if any remain.
  bool trim(Instant now);

  /// Needs no lock.
  Doorbell& doorbell() { return doorbell_; }
  SegmentPool& pool() { return pool_; }

 private:
  struct Peer {
    ProcId id;
    std::optional<LinkWriter> writer;  // empty if the dial failed
    std::optional<LinkReader> reader;  // empty until the peer has dialled
    std::optional<io::Timer> hung_up;
    bool broken = false;
  };

  Peer& peer(const ProcId& id);
  void read(Peer& peer, bool poked);
  template <class Action>
  void guarded(Peer& peer, Action action);

  io::EventLoop& loop_;
  ProcId self_;
  Listener& listener_;
  io::Fd doorbell_memory_ = Doorbell::make_memory();
  Doorbell doorbell_{doorbell_memory_};
  SegmentPool pool_;
  std::size_t early_descriptors_ = 0;  // see `LinkWriter`
  std::map<ProcId, Peer> peers_;
  std::array<std::vector<Peer*>, Doorbell::kGroups> readers_;
};

}  // namespace monarch::transport
