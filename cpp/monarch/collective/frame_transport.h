#pragma once

#include <deque>

#include "monarch/base/buffer.h"
#include "monarch/base/error.h"
#include "monarch/collective/operation.h"
#include "monarch/collective/peers.h"

namespace monarch::collective {

/// The transport carries the frames of one collective at a time. Sends are queued and receives
/// block, so an algorithm cannot deadlock if each rank receives a peer's frames in the order in
/// which they were sent. One thread at a time. A failure is an `Error` that names the rank at
/// fault.
class FrameTransport {
 public:
  explicit FrameTransport(Peers& peers) : peers_(peers), peer_states_(peers.ranks()) {}

  /// `interrupt`, if there is one, is called during waits and may throw.
  void begin(const Fingerprint& fingerprint, Duration timeout, void (*interrupt)());
  /// Blocks until all that was sent is on its way.
  void end();
  std::uint64_t finished() const { return finished_; }

  /// `bytes` must stay as they are until the peer has them, or until `flush`.
  void send(int to, std::string_view bytes);
  /// Blocks while a few of these wait for the same peer.
  void send(int to, Buffer bytes);
  void flush();
  /// The peer's next frame, which must have this size. It is valid until `release`.
  const char* receive(int from, std::size_t size);
  void release(int from) { peer_states_[from].pipe->pop(); }

  void send_fingerprint(int to) {
    send(to, {reinterpret_cast<const char*>(&fingerprint_), sizeof fingerprint_});
  }
  /// Throws unless the peer has begun the same collective.
  void check_fingerprint(int from);

 private:
  struct Queued {
    std::string_view bytes;
    Buffer owner;
  };
  struct PeerState {
    bulk::Pipe* pipe = nullptr;
    std::deque<Queued> queue;
    std::size_t owned = 0;
    bool busy = false;
  };

  bulk::Pipe* pipe(int peer);
  void push(int to, Queued frame);
  bool pump(int to);
  void pump_all();
  template <class Ready>
  void wait(int peer, Ready ready);
  template <class Action>
  auto blaming(int peer, Action action);
  [[noreturn]] void blame(int peer, const Error& error);
  void check(int peer, Instant now);
  void check_time(int peer, Instant now);

  Peers& peers_;
  std::vector<PeerState> peer_states_;
  std::vector<bulk::Pipe*> pipes_;
  std::vector<int> busy_;  // the peers for which something waits
  Fingerprint fingerprint_;
  bool agreeing_ = false;
  std::atomic<std::uint64_t> finished_ = 0;
  Duration timeout_{};
  Instant began_;
  std::pair<int, Instant> demanded_;  // from whom, and when this rank's own deadline was due then
  void (*interrupt_)() = nullptr;
};

}  // namespace monarch::collective
