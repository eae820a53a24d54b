#pragma once

#include "monarch/collective/frame_transport.h"
#include "monarch/collective/point_to_point.h"
#include "monarch/collective/progress_stats.h"
#include "monarch/collective/topology.h"
#include "monarch/telemetry/status_provider.h"

namespace monarch::collective {

/// This is one rank's end of a process group: a set of processes that run collectives on host
/// memory. Any thread.
///
/// Collectives run in the order in which they were started: on the thread that waits for them, if
/// one does in time, and else on the group's own. Any failure is final, and reaches every rank.
class Group {
 public:
  using Handle = std::shared_ptr<Operation>;
  /// How long `close` waits for collectives and sends that nobody has waited for.
  static constexpr Duration kCloseTimeout = std::chrono::seconds(10);

  /// `timeout` bounds a collective from when it runs, and a wait for a send or a receive.
  Group(int rank, int ranks, Duration timeout);
  ~Group();

  // To form it, each rank gives the others its addresses. Another thread may abort it meanwhile.
  std::string local_address() const { return peers_.address(); }
  std::string listen(const std::string& address, const bulk::Network& network);
  void join(std::vector<Member> members, const bulk::Network& network);

  /// Never blocks. With `awaited`, it may not begin before `wait`. Throws `Error` for a bad
  /// request.
  Handle start(Request request, bool awaited = false);
  /// False at the deadline. If `interrupt` throws while this thread runs a collective, the group
  /// fails.
  bool wait(const Handle& operation, Instant deadline = kNever, void (*interrupt)() = nullptr);
  /// Makes `next_ended` give its id, once it is done.
  void announce_end(const Handle& operation);
  /// Blocks. Empty when the group has closed and there are no more.
  std::optional<std::uint64_t> next_ended();

  void set_timeout(Duration timeout) { timeout_ = timeout; }
  /// Returns the group's failure, which is empty if there has been none.
  std::string failure() const { return peers_.failure(); }
  /// If the failure is that this rank lost a peer, or its link to one: that peer.
  std::optional<int> lost_peer() const { return peers_.lost_peer(); }
  /// Fails the group if a peer has died. It is for traffic that goes around this group, and so
  /// shows it no death. Returns whether it has failed.
  bool fail_if_any_died();
  /// Both return when every operation is done, and the group's threads and pipes have ended.
  void abort(const std::string& reason);
  void close();

 private:
  telemetry::Json describe();
  void require_open() const;
  void work();
  void run_next(std::unique_lock<std::mutex>& lock, void (*interrupt)());
  void finish(const Handle& operation, const std::string& error);

  Peers peers_;
  Topology topology_;
  FrameTransport transport_{peers_};
  std::optional<PointToPoint> point_to_point_;
  std::atomic<Duration> timeout_;

  std::mutex mutex_;
  std::condition_variable queued_;
  std::condition_variable ended_;
  std::condition_variable announced_;
  std::deque<Handle> queue_;
  std::deque<std::uint64_t> announcements_;
  std::uint64_t last_id_ = 0;
  std::size_t owed_ = 0;  // collectives and sends that are not done
  bool running_ = false;
  bool closing_ = false;
  bool closed_ = false;
  std::once_flag close_once_;
  std::thread worker_;
  std::string name_;  // the same on every rank
  ProgressStats progress_;
  telemetry::StatusProvider status_provider_{[this] { return describe(); }};
};

}  // namespace monarch::collective
