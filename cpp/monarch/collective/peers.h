#pragma once

#include <array>
#include <deque>

#include "monarch/bulk/pipe_connector.h"
#include "monarch/bulk/waiter.h"

namespace monarch::collective {

/// A member says where one rank of a group is.
struct Member {
  std::string host;  // equal for ranks that can share memory
  std::string name;  // for messages, such as "node7, pid 4121"
  std::string local_address;
  std::string tcp_address;  // if there are several hosts
};

/// Two ranks that need each other have a pipe for each of these uses.
enum class Use : std::uint8_t {
  collectives,
  point_to_point,  // always read, so that news of a failure never waits behind data
};

/// This holds the pipes of one rank of a group, and what it knows of the other ranks' ends. Any
/// thread.
class Peers {
 public:
  struct End {
    Instant when;
    std::string how;  // a sentence that names the rank
    /// If it left on purpose: how many collectives it had finished.
    std::optional<std::uint64_t> collectives;
  };

  Peers(int rank, int ranks);
  ~Peers() { close(); }
  const std::string& address() const { return address_; }
  bulk::PipeConnector& connector() { return *connector_; }
  /// Ends every pipe. Only the address and the failure may be asked for after it.
  void close();
  /// Gives it the members. Call it before any method below. Pipes that others open may come
  /// earlier.
  void introduce(std::vector<Member> members, bulk::Network network);

  int rank() const { return rank_; }
  int ranks() const { return static_cast<int>(peers_.size()); }
  std::string name(int rank) const;

  /// Null until both pipes are open, which this sets about, or if the peer cannot be reached. A
  /// pipe belongs to the thread of its use, whose waiter is woken at each change of anything here.
  bulk::Pipe* pipe(int peer, Use use);
  bulk::Waiter& waiter(Use use) { return waiters_[static_cast<std::size_t>(use)]; }
  /// The peers whose pipes have opened since the last call.
  std::vector<int> take_arrivals();
  /// Gives up on those that have not opened theirs in time.
  void expire();

  /// Records that a peer has ended. Only the first record for a peer counts.
  void note_end(int peer, const std::string& what, std::optional<std::uint64_t> collectives = {});
  std::map<int, End> ends() const;
  bool any_ended() const { return any_ended_; }

  /// When a collective times out, the rank that it waits for may itself wait for another. So each
  /// gives the next a little less time to name the culprit than it has itself.
  void expect_culprit(Instant by);
  Instant culprit_due() const { return culprit_due_; }
  void forget_culprit() { culprit_due_ = kNever; }
  void demand_culprit(int peer, Duration within);
  std::map<int, Duration> take_demands();

  /// The first failure sticks, and the group does nothing after it.
  void fail(const std::string& why);
  bool failed() const { return failed_; }
  /// Empty if there is none.
  std::string failure() const;
  /// Returns the peer whose end, as this rank saw it, is the failure. One that left is none.
  std::optional<int> lost_peer() const;

 private:
  struct Peer {
    std::array<std::unique_ptr<bulk::Pipe>, 2> pipes;
    std::atomic<bool> open = false;
    bool wanted = false;
    Instant deadline = kNever;
  };

  void connect(int peer);
  void admit(const std::string& bytes, std::unique_ptr<bulk::Pipe> pipe);
  void install(int peer, Use use, std::unique_ptr<bulk::Pipe> pipe);
  void wake() const;

  const int rank_;
  std::string address_;  // its connector's
  std::vector<bulk::Waiter> waiters_{2};
  mutable std::mutex mutex_;
  std::deque<Peer> peers_;
  std::vector<Member> members_;
  bulk::Network network_;
  std::vector<int> arrivals_;
  std::map<int, End> ends_;
  std::atomic<bool> any_ended_ = false;
  std::atomic<Instant> culprit_due_ = kNever;
  std::map<int, Duration> demands_;
  std::string failure_;
  std::atomic<bool> failed_ = false;
  std::unique_ptr<bulk::PipeConnector> connector_;
};

}  // namespace monarch::collective
