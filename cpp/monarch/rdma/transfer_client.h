#pragma once

#include "monarch/mesh/ticket.h"
#include "monarch/rdma/data_connection.h"
#include "monarch/rdma/proc_state.h"

namespace monarch::rdma {

/// Sends the request as an ordinary call, which fails if the owner has died.
Ticket send_to_owner(const std::shared_ptr<Runtime>& runtime, const ProcId& owner,
                     const OwnerRequest& owner_request);

/// A work request lists copies between one owner's buffers and this proc's memory, all in one
/// direction and between the same kinds of memory.
struct WorkRequest {
  std::vector<Range> ranges;
  std::vector<device::Span> local;  // one for each range
  std::vector<Guard> guards;        // of that memory
  bool writes = false;
  bool remote_on_gpu = false;
};

/// A transfer client runs work requests against one owner, one at a time, by the best route that
/// works. It blocks.
class TransferClient {
 public:
  /// This is what has been learned about the way to the owner, which all its clients share.
  struct RouteState {
    std::atomic<bool> was_dialled = false;
    std::atomic<bool> needs_relay = false;
    std::atomic<bool> lacks_ucx = false;
  };

  TransferClient(ProcState& state, const ProcId& owner, std::shared_ptr<RouteState> route_state)
      : state_(state), owner_(owner), route_state_(std::move(route_state)) {}

  /// Throws `Error`. `check` must throw from `deadline` on, after which nothing is written.
  TransferStats run(const WorkRequest& work, Instant deadline, const Check& check);

 private:
  void copy_within(const WorkRequest& work);
  Route run_once(const WorkRequest& work, bool& has_begun);
  Route relay(const WorkRequest& work);
  void connect();
  std::unique_ptr<bulk::Pipe> dial(const Location& location, const Settings& settings,
                                   std::string& trouble);
  void pair(UcxLink::Fabrics fabrics);
  Grant request(const PipeRequest& pipe_request);
  Grant receive_grant();
  bool copy_directly(const WorkRequest& work, const std::vector<RemoteMemory>& places);
  Buffer ask_owner(const OwnerRequest& owner_request);
  Location locate();
  Duration owners_deadline(Duration clock) const;

  ProcState& state_;
  const ProcId owner_;
  const std::shared_ptr<RouteState> route_state_;
  const bool is_near_ = state_.is_near(owner_);
  std::optional<DataConnection> connection_;
  std::string path_;
  bool may_read_process_ = true;
  Instant deadline_;
  Check check_;
};

}  // namespace monarch::rdma
