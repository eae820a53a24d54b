#pragma once

#include <deque>

#include "monarch/base/recent.h"
#include "monarch/rdma/transfer_client.h"

namespace monarch::rdma {

/// This is one copy between a buffer and as many bytes of this proc's memory.
struct Copy {
  Handle buffer;
  std::uint64_t offset = 0;
  device::Span local;
  bool writes = false;
  std::vector<Guard> guards;  // of `local`
};

/// The service runs one proc's one-sided transfers, as an owner and as a user of buffers. Any
/// thread. Nothing here blocks but `close`.
///
/// Each ticket gets one reply, which on `Status::raised` holds the reason. Memory is in use until
/// the completion queue has released its token.
class Service {
 public:
  /// Connections to one owner that work at once, each on a thread of its own at both ends.
  static constexpr std::size_t kConnectionsMax = 4;
  /// A connection that has been idle for this long is closed.
  static constexpr Duration kIdleTimeout = std::chrono::seconds(10);

  Service(std::shared_ptr<Runtime> runtime, Settings settings);
  ~Service() { close(); }

  ProcState& state() { return state_; }
  Handle expose(Region region);
  /// The copies run in any order, after the work that is queued on their streams. When the ticket
  /// is done none is running, even if one has failed. Throws `Error` if one is outside its buffer.
  Ticket transfer(const std::vector<Copy>& copies, Duration timeout, std::uint64_t token);
  Ticket drop(const Handle& buffer) {
    return send_to_owner(state_.runtime, buffer.owner, Drop{buffer.id});
  }
  /// Ends all transfers, registrations and threads.
  void close();

 private:
  struct Transfer;
  struct QueuedWork {
    std::shared_ptr<Transfer> transfer;
    WorkRequest work;
  };
  struct Queue {
    std::deque<QueuedWork> pending;
    std::condition_variable filled;
    std::size_t threads = 0;
    std::size_t idle_threads = 0;
    std::atomic<Instant> next_sweep;
    std::shared_ptr<TransferClient::RouteState> route_state;
  };

  void enqueue(const ProcId& owner, QueuedWork queued);
  void work(const ProcId& owner, Queue& queue);
  std::optional<TransferStats> run(TransferClient& client, Queue& queue, const QueuedWork& queued);
  void sweep(Queue& queue);
  void finish(Transfer& transfer, const std::optional<TransferStats>& route_stats,
              const std::string& error);

  ProcState state_;
  std::mutex mutex_;
  std::map<ProcId, Queue> queues_;
  Recent<ProcId, std::shared_ptr<TransferClient::RouteState>> route_state_;
  io::ThreadGroup threads_;
  std::once_flag close_once_;
};

}  // namespace monarch::rdma
