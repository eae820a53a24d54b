#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "monarch/base/recent.h"
#include "monarch/io/connection.h"
#include "monarch/wire/control.h"

namespace monarch::host {

/// The broker holds the agent's connections. It passes links between procs, and tells each of its
/// peers' ends.
class LinkBroker {
 public:
  /// A dial can outrun the request for its mesh. After this long, the mesh is taken to be gone.
  static constexpr Duration kUnknownProcTimeout = std::chrono::seconds(30);

  class Listener {
   public:
    virtual ~Listener() = default;
    /// Anything but a dial, from a proc of this host. If it throws `Error`, the proc is cut off.
    virtual void request(const ProcId& from, control::ToAgent request, std::vector<io::Fd> fds) = 0;
    virtual void hung_up(const ProcId& proc) = 0;
    /// From a proc or a guest.
    virtual void inspect(control::Inspect request, std::function<void(control::Done)> answer) = 0;
  };

  LinkBroker(io::EventLoop& loop, Listener& listener);

  void take_guests(io::Fd listening);
  /// The proc need not have started. It gets `first`, and then the dials that waited for it.
  void connect(const ProcId& proc, io::Fd socket, std::optional<io::Packet> first);
  /// `listener` hears of the end of `proc`, even if the two are never linked.
  void subscribe(const ProcId& listener, const ProcId& proc);
  void send(const ProcId& to, const control::FromAgent& news);
  /// Handles what `proc` sent before it ended.
  void read_last(const ProcId& proc);
  /// Disconnects the procs. Call `connect` at once for those that are restarting.
  void announce(const std::vector<control::ProcLoss>& losses);

 private:
  using PeerId = std::uint64_t;
  /// The controller, a proc, or a guest: a process of another controller.
  struct Peer {
    std::unique_ptr<io::Connection> connection;
    std::optional<ProcId> proc;
    bool greeted = false;
    std::set<ProcId> linked;
    std::multiset<ProcId> unheard_restarts;
  };
  struct EarlyDial {
    PeerId peer = 0;
    control::Dial dial;
    std::vector<io::Fd> link;
    Instant deadline;
  };

  PeerId add(io::Fd socket, std::optional<ProcId> proc);
  void accept_guests();
  void read(PeerId id);
  void handle(PeerId id, control::ToAgent request, std::vector<io::Fd> fds);
  void dial(PeerId from, const control::Dial& dial, std::vector<io::Fd> link);
  void answer_early_dials();
  void send(PeerId to, const control::FromAgent& news, std::vector<io::Fd> fds = {});

  io::EventLoop& loop_;
  Listener& listener_;
  std::optional<io::Watch> guests_;  // on a controller's host
  io::Timer guest_retry_;
  io::Timer ticker_;
  PeerId last_peer_ = 0;
  std::map<PeerId, Peer> peers_;
  std::map<ProcId, PeerId> procs_;
  std::list<EarlyDial> early_dials_;
  Recent<ProcId, Failure> ended_;
};

}  // namespace monarch::host
