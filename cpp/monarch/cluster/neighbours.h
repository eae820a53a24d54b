#pragma once

#include <map>
#include <set>
#include <vector>

#include "monarch/cluster/resumable_link.h"
#include "monarch/cluster/routes.h"

namespace monarch::cluster {

/// This holds one host's links to other hosts: it dials and resumes them, spreads the log over
/// them, and watches their peers.
///
/// A host dials those below it in the tree and never those above, so the controller needs no port.
/// It reports a child that is silent, and leaves the job when the controller has been.
class Neighbours {
 public:
  /// Acknowledgements of forward requests wait this long for another item to travel with.
  static constexpr Duration kAckDelay = std::chrono::milliseconds(2);
  /// A link to a dead host stays this long, to bring it the news.
  static constexpr Duration kCloseDelay = std::chrono::seconds(1);

  class Listener {
   public:
    virtual ~Listener() = default;
    /// May throw `Error` if the content makes no sense.
    virtual void forward_requested(const LinkId& from, ForwardRequest forward_request,
                                   Content content, Buffer body) = 0;
    virtual void done(std::uint64_t forward_id) = 0;
    virtual void report_failure(FailureReport failure_report) = 0;
    /// `epoch` is the length of the log before it.
    virtual void hosts_died(const HostsDead& death, std::uint32_t epoch) = 0;
    virtual void routes_changed() = 0;
  };

  /// `liveness_timeout` is this host's own, if it is a worker.
  Neighbours(GatewayEnvironment& environment, Listener& listener, HostId job, HostIncarnation self,
             Duration liveness_timeout);

  // The environment reports its events with these.

  /// If it is admitted, the connection takes the place of the link's last.
  Answer admit(const Greeting& greeting);
  void answered(const LinkId& id, const Answer& answer);
  void dial_failed(const LinkId& id, DialError dial_error, const std::string& reason);
  void disconnected(const LinkId& id, const std::string& reason);
  void receive(const LinkId& id, std::string_view bytes);
  void has_room(const LinkId& id) { unwritten_.insert(id); }
  void tick();
  /// Call after each event.
  void write_out();

  /// Appends to the membership log. Only the controller's gateway may.
  void record(Entry entry);
  /// Tells the controller that it is about to `report_own_exit`.
  void give_notice();
  /// Reports this host's own failure, which spares the others the wait. `what` completes "the host
  /// ...".
  void report_own_exit(const std::string& host_name, Cause cause, const std::string& what);
  /// Hangs up on everybody, once they have what was sent.
  void leave(const Failure& why);
  bool has_left() const { return left_; }
  bool finished() const { return left_ && neighbours_.empty(); }

  /// `content` is encoded. Small items go on stream 0, and others by `stream_key`.
  void send(const LinkId& id, const ForwardRequest& forward_request, const std::string& content,
            Buffer body, std::uint64_t stream_key);
  void report_done(const LinkId& id, std::uint64_t forward_id, bool at_once);
  /// Says whether the peer is neither dead nor suspect.
  bool is_healthy(const LinkId& id) const;
  /// A link outside the tree, if it is healthy. It is dialled on first use.
  std::optional<LinkId> shortcut(HostIndex host);
  const Routes& routes() const { return routes_; }
  const MembershipLog& membership() const { return membership_; }
  const HostIncarnation& self() const { return self_; }
  std::size_t count() const { return neighbours_.size(); }

 private:
  enum class State : std::uint8_t { idle, dialling, connected };
  struct Neighbour {
    PeerLiveness liveness;
    ResumableLink link;
    State state = State::idle;
    std::uint64_t attempt = 0;
    std::string host_name;
    /// Until the first connection tells how much of the log must go first.
    std::vector<std::pair<ResumableLink::Item, std::uint32_t>> backlog;
    std::uint32_t told = 0;
    std::vector<std::uint64_t> done;
    Instant drop_at = kNever;
    bool suspect = false;
    bool doubted = false;  // as the controller was last told
    bool reported = false;
  };

  Neighbour& dial_if_new(const HostIncarnation& peer);
  void dial(const LinkId& id, Neighbour& neighbour);
  void connect(const LinkId& id, Neighbour& neighbour, std::uint64_t received,
               std::uint32_t log_size);
  void take(const LinkId& id, Neighbour& neighbour, ResumableLink::Item item);
  void learn(LogAppend log_append);
  void send_log(const LinkId& id, Neighbour& neighbour);
  void queue(const LinkId& id, Neighbour& neighbour, ResumableLink::Item item,
             std::uint32_t stream);
  void send_acks(const LinkId& id, Neighbour& neighbour);
  void beat(const LinkId& id, Neighbour& neighbour);
  void begin_closing(Neighbour& neighbour);
  void give_up(const LinkId& id, Neighbour& neighbour, const std::string& reason);
  void keep_lease(Instant now, Duration late);
  void check_liveness(const LinkId& id, Neighbour& neighbour, Instant now);
  void report_failure(const LinkId& id, Neighbour& neighbour, const std::string& what);
  Failure describe(HostIndex host, const std::string& name, Cause cause,
                   const std::string& what) const;
  void plan_routes();
  void tick_by(Instant when);

  GatewayEnvironment& environment_;
  Listener& listener_;
  HostId job_;
  HostIncarnation self_;
  Duration liveness_timeout_;
  MembershipLog membership_;
  std::map<LinkId, Neighbour> neighbours_;
  std::set<LinkId> unwritten_;
  Routes routes_;
  Instant root_heard_;
  Instant agent_lease_due_;
  Instant tick_due_ = kNever;
  bool routes_stale_ = false;
  bool left_ = false;
};

}  // namespace monarch::cluster
