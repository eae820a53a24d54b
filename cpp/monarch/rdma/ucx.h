#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "monarch/device/memory.h"

namespace monarch::rdma {

/// Whether the kernel lists an RDMA device, under `SYSFS_PATH` or else /sys. It loads nothing.
bool has_rdma_device();

/// This is one end of a UCX connection, with a worker of its own. One thread at a time may use it.
/// Every failure is an `Error`, after which it can only be destroyed.
///
/// Both ends name their own memory for each message, and the receiver reads it by RDMA. When a call
/// has ended in any way, this end is done with that memory, though UCX may keep it registered. No
/// `receive` succeeds with bytes that were read after their `send` had thrown.
class UcxLink {
 public:
  enum class Fabrics : std::uint8_t {
    rdma,  // it throws if no RDMA device works, and opens no TCP port
    any,   // whatever `UCX_TLS` allows
  };
  /// Called at least every 50 ms of a wait, which it ends by throwing.
  using Check = std::function<void()>;

  /// The first one loads UCX. If that has failed once, every later one throws the same at once.
  explicit UcxLink(Fabrics fabrics);
  UcxLink(const UcxLink&) = delete;
  UcxLink& operator=(const UcxLink&) = delete;
  /// Does not wait for the peer, whose last `send` may fail if it has not returned yet.
  ~UcxLink();

  /// For the other end's `connect`.
  std::string address() const;
  /// Does not wait for the peer. UCX does not validate `address`, so it must be a trusted peer's.
  void connect(const std::string& address);
  /// What UCX has chosen, such as "rc_mlx5/mlx5_0:1". Only after `connect`.
  std::string transports() const;

  /// Whether `send` and `receive` accept this kind of memory. For a GPU's, UCX needs that GPU's
  /// context to be current on the calling thread.
  bool takes(const device::Span& memory) const;

  /// Each `send` meets the peer's next `receive`, which must be as large. Once `send` has returned,
  /// the peer needs nothing more from this end to finish its `receive`.
  void send(const device::Span& from, const Check& check);
  void receive(const device::Span& to, const Check& check);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace monarch::rdma
