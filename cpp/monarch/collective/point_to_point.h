#pragma once

#include <condition_variable>
#include <list>

#include "monarch/collective/operation.h"
#include "monarch/collective/peers.h"

namespace monarch::collective {

/// This runs sends and receives between two ranks, and spreads the news of a failure, on a thread
/// of its own.
///
/// A send is first offered, and its data follows when a receive has accepted it. So whatever
/// arrives can be read at once, and neither a slow program nor a collective holds anything up.
class PointToPoint {
 public:
  using OperationPtr = std::shared_ptr<Operation>;
  /// Called once for each operation, with an error or with none.
  using Finish = std::function<void(const OperationPtr&, const std::string& error)>;

  PointToPoint(Peers& peers, Finish finish);
  /// Tells the peers that this rank has left after so many collectives, unless the group has
  /// failed. Operations that are left end with an error.
  void close(std::uint64_t collectives);

  /// Any thread, before `close`.
  void add(OperationPtr operation);
  /// After a failure, waits briefly until the peers have been told. Else this process could exit
  /// first, and take the blame.
  void await_told();

 private:
  enum class Opcode : std::uint8_t {
    offer,
    accept,
    data,
    received,
    find_culprit,
    failure,
    goodbye
  };
  struct ControlFrame {
    Opcode opcode;
    std::string bytes;
    OperationPtr ends;  // is done once the note is on its way
  };
  struct Offer {
    std::uint64_t id = 0;
    std::int64_t tag = 0;
    Fingerprint fingerprint;
  };
  struct PeerState {
    bulk::Pipe* pipe = nullptr;
    std::list<ControlFrame> control_frames;
    std::vector<OperationPtr> ending;
    std::list<Offer> offers;
    std::map<std::uint64_t, OperationPtr> offered;
    std::list<OperationPtr> sending;
    std::list<OperationPtr> sent;
    std::list<OperationPtr> receiving;
    std::size_t sent_bytes = 0;  // of the first
    std::size_t received_bytes = 0;
    bool told = false;  // of the failure, or of this rank's leaving
    bool ended = false;
  };

  void run();
  bool step();
  void take(const OperationPtr& operation);
  bool matches(int from, const Offer& offer, const OperationPtr& receive);
  void serve(int peer, PeerState& state);
  void read(int peer, PeerState& state, const bulk::Frame& frame);
  void write(PeerState& state);
  void end_operations_with(int peer, const Peers::End& end);
  void end_operations(PeerState& state, const std::string& error);
  bool send_final_frames(Opcode opcode, const std::string& bytes, const std::string& error);

  Peers& peers_;
  Finish finish_;
  std::map<int, PeerState> peer_states_;
  std::vector<bulk::Pipe*> pipes_;
  std::list<OperationPtr> receives_;  // that no offer has matched
  bool moved_ = false;                // in this step
  std::size_t known_ends_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<OperationPtr> added_;
  std::optional<std::uint64_t> goodbye_;
  bool all_told_ = false;
  std::thread thread_;
};

}  // namespace monarch::collective
