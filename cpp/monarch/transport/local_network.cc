#include "monarch/transport/local_network.h"

#include <algorithm>
#include <bit>

#include "monarch/base/error.h"
#include "monarch/base/recent.h"

namespace monarch::transport {
namespace {

// The descriptors that make a link, in order.
constexpr std::size_t kSocket = 0;
constexpr std::size_t kRing = 1;
constexpr std::size_t kDoorbell = 2;
constexpr std::size_t kParts = 3;

// A closed link nearly always means a death, whose cause the agent is about to report.
constexpr Duration kDeathNoticeTimeout = std::chrono::seconds(30);

}  // namespace

LocalNetwork::LocalNetwork(io::EventLoop& loop, ProcId self, Listener& listener)
    : loop_(loop), self_(self), listener_(listener) {}

template <class Action>
void LocalNetwork::guarded(Peer& peer, Action action) {
  if (peer.broken) return;
  try {
    action();
  } catch (const std::exception& error) {
    peer.broken = true;
    listener_.broken(peer.id, error.what());
  }
}

LocalNetwork::Peer& LocalNetwork::peer(const ProcId& id) {
  const auto [entry, is_new] = peers_.try_emplace(id);
  Peer& found = entry->second;
  if (!is_new) return found;
  found.id = id;
  guarded(found, [&] {
    auto [ours, theirs] = io::socket_pair();
    std::vector<io::Fd> link(kParts);
    link[kSocket] = std::move(theirs);
    link[kRing] = Ring::make_memory();
    link[kDoorbell] = doorbell_memory_.duplicate();
    found.hung_up.emplace(loop_, [this, id] { listener_.broken(id, "it closed the link"); });
    found.writer.emplace(loop_, std::move(ours), link[kRing], pool_, Doorbell::group_of(self_),
                         early_descriptors_, [this, &found] {
                           if (const std::string& why = found.writer->failure(); !why.empty()) {
                             return guarded(found,
                                            [&] { throw Error(Code::system, "the sender ", why); });
                           }
                           listener_.hung_up(found.id);
                           found.hung_up->fire_by(Clock::now() + kDeathNoticeTimeout);
                         });
    listener_.dial(id, std::move(link));
  });
  return found;
}

void LocalNetwork::send(const ProcId& to, Message message) {
  Peer& receiver = peer(to);
  guarded(receiver, [&] { receiver.writer->send(std::move(message)); });
}

// Always dials back: that gives the peer our doorbell, and us the news of its death.
void LocalNetwork::accept(const ProcId& from, std::vector<io::Fd> link) {
  Peer& sender = peer(from);
  guarded(sender, [&] {
    if (link.size() != kParts || sender.reader) throw Error(Code::protocol, "an unexpected dial");
    sender.writer->set_doorbell(link[kDoorbell]);
    sender.reader.emplace(loop_, std::move(link[kSocket]), link[kRing],
                          [this, &sender] { read(sender, true); });
    readers_[Doorbell::group_of(from)].push_back(&sender);
    read(sender, true);
  });
}

void LocalNetwork::read(Peer& peer, bool poked) {
  guarded(peer, [&] {
    if (poked) peer.reader->read_socket();
    // Ends within one ring's worth of bytes, because no room is freed until afterwards.
    while (auto message = peer.reader->receive()) listener_.deliver(peer.id, std::move(*message));
    if (peer.reader->release()) peer.writer->poke();
    if (poked) peer.writer->flush();
  });
}

void LocalNetwork::drain() {
  for (std::uint64_t announced = doorbell_.take_announced(); announced != 0;
       announced &= announced - 1) {
    for (Peer* sender : readers_[std::countr_zero(announced)]) read(*sender, false);
  }
}

void LocalNetwork::drop(const ProcId& proc) {
  Peer* gone = find(peers_, proc);
  if (gone == nullptr) return;
  if (gone->reader) read(*gone, true);
  std::erase(readers_[Doorbell::group_of(proc)], gone);
  peers_.erase(proc);
}

std::vector<ProcId> LocalNetwork::drop_all(std::optional<HostId> host) {
  std::vector<ProcId> gone;
  for (const auto& [id, peer] : peers_) {
    if (!host || id.host == host) gone.push_back(id);
  }
  for (const ProcId& id : gone) drop(id);
  return gone;
}

bool LocalNetwork::trim(Instant now) {
  const bool any_remain = pool_.trim(now);
  for (auto& [id, each] : peers_) {
    if (!each.broken) each.writer->retire_segments();
  }
  return any_remain;
}

bool LocalNetwork::flushed() const {
  return std::ranges::all_of(peers_, [](const auto& entry) {
    return entry.second.broken || entry.second.writer->flushed();
  });
}

}  // namespace monarch::transport
