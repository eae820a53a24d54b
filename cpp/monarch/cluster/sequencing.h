#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "monarch/cluster/router.h"

// These classes give messages an order that does not depend on the route that envelopes take. Each
// names the undelivered envelopes that must go before it, with their hosts, so a cast costs nothing
// for each receiver.
namespace monarch::cluster {

/// The sequencer stamps each envelope at its origin. What one proc sends falls into *streams*, one
/// for each inbox, which do not wait for each other. So a large message delays no other actor.
class Sequencer {
 public:
  /// Whether a message waits for all of its sender's earlier ones, as news of an end must.
  static bool waits_for_all(Kind kind);

  Stamp stamp(const ProcId& from, const Header& header, std::uint32_t epoch, const Ranges& hosts);
  /// Every living host that it was for has delivered it.
  void delivered(std::uint64_t number);
  bool empty() const { return open_.empty() && streams_.empty(); }

 private:
  using StreamId = std::pair<ProcId, InboxId>;
  /// Its undelivered envelopes, less those that a later one already waits for.
  struct Stream {
    std::map<HostIndex, Dependency> to_one;
    std::vector<Dependency> to_several;
  };
  struct Open {
    std::vector<StreamId> streams;
    HostIndex first_host = 0;
  };

  static void collect(const Stream& stream, const Ranges& hosts, std::vector<Dependency>& after);
  static void append(Stream& stream, const Dependency& dependency);

  std::map<StreamId, Stream> streams_;
  std::map<std::uint64_t, Open> open_;
  std::uint64_t last_number_ = 0;
};

/// The reorder buffer works at the receiver. It holds an envelope until those that it names have
/// been delivered, and drops one that comes again. An envelope's receipt is dropped only then.
class ReorderBuffer {
 public:
  using Deliver = std::function<void(const Envelope&, const Buffer&)>;

  /// Envelopes from before `first_epoch` were meant for this host's predecessor.
  void add(Router::RoutedContent routed, HostIndex self, std::uint32_t first_epoch,
           const Deliver& deliver);
  void forget(const Ranges& hosts);
  bool holds_any() const;

 private:
  struct Origin {
    std::uint64_t floor = 0;
    std::set<std::uint64_t> delivered;                         // from the floor on
    std::multimap<std::uint64_t, Router::RoutedContent> held;  // by the number that it waits for

    bool has(std::uint64_t number) const { return number < floor || delivered.contains(number); }
  };

  std::map<HostIncarnation, Origin> origins_;
};

}  // namespace monarch::cluster
