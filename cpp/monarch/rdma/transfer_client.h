#pragma once

#include "monarch/mesh/ticket.h"
#include "monarch/rdma/data_connection.h"
#include "monarch/rdma/proc_state.h"

namespace monarch::rdma {

/// Sends the errand as an ordinary call, which fails if the owner has died.
Ticket send_errand(const std::shared_ptr<Runtime>& runtime, const ProcId& owner,
                   const Errand& errand);

/// Copies between one owner's buffers and this proc's memory, all in one direction and between the
/// same kinds of memory.
struct Load {
  std::vector<Range> ranges;
  std::vector<device::Span> local;  // one for each range
  std::vector<Guard> guards;        // of that memory
  bool writes = false;
  bool remote_on_gpu = false;
};

/// Moves loads to and from one owner, one at a time, by the best route that works. It blocks.
class Mover {
 public:
  /// What has been learned about the way to the owner, which all its movers share.
  struct Lore {
    std::atomic<bool> was_dialled = false;
    std::atomic<bool> needs_relay = false;
    std::atomic<bool> lacks_ucx = false;
  };

  Mover(Site& site, const ProcId& owner, std::shared_ptr<Lore> lore)
      : site_(site), owner_(owner), lore_(std::move(lore)) {}

  /// Throws `Error`. `check` must throw from `deadline` on, after which nothing is written.
  Passage move(const Load& load, Instant deadline, const Check& check);

 private:
  void copy_within(const Load& load);
  Route move_once(const Load& load, bool& has_begun);
  Route relay(const Load& load);
  void connect();
  std::unique_ptr<bulk::Pipe> dial(const Location& location, const Settings& settings,
                                   std::string& trouble);
  void pair(UcxLink::Fabrics fabrics);
  Grant request(const Turn& turn);
  Grant hear_grant();
  bool copy_directly(const Load& load, const std::vector<Place>& places);
  Buffer run_errand(const Errand& errand);
  Location locate();
  Duration owners_deadline(Duration clock) const;

  Site& site_;
  const ProcId owner_;
  const std::shared_ptr<Lore> lore_;
  const bool is_near_ = site_.is_near(owner_);
  std::optional<Link> link_;
  std::string way_;
  bool may_read_process_ = true;
  Instant deadline_;
  Check check_;
};

}  // namespace monarch::rdma
