#include "monarch/collective/peers.h"

#include "monarch/wire/codec.h"

namespace monarch::collective {
namespace {

constexpr Duration kConnectTimeout = std::chrono::seconds(30);

// Only the lower rank opens pipes. The higher one asks for them, by a dial that has no `use`.
struct Greeting {
  std::string to;  // the local address of the one that is meant, which no other group has
  std::int32_t from = 0;
  std::optional<Use> use;

  MONARCH_FIELDS(to, from, use)
};

}  // namespace

Peers::Peers(int rank, int ranks) : rank_(rank), peers_(ranks) {
  const std::scoped_lock lock(mutex_);
  connector_ = std::make_unique<bulk::PipeConnector>(std::bind_front(&Peers::admit, this));
  address_ = connector_->local_address();
}

void Peers::close() {
  std::unique_lock lock(mutex_);
  auto connector = std::move(connector_);
  lock.unlock();
  connector.reset();
  lock.lock();
  for (Peer& peer : peers_) peer.pipes = {};
  waiters_.clear();
}

void Peers::introduce(std::vector<Member> members, bulk::Network network) {
  const std::scoped_lock lock(mutex_);
  members_ = std::move(members);
  network_ = std::move(network);
  for (int peer = 0; peer < ranks(); ++peer) {
    if (std::exchange(peers_[peer].wanted, false)) connect(peer);
  }
}

std::string Peers::name(int rank) const {
  return text("rank ", rank, " (", members_[rank].name, ")");
}

bulk::Pipe* Peers::pipe(int peer, Use use) {
  if (peers_[peer].open) return peers_[peer].pipes[static_cast<std::size_t>(use)].get();
  const std::scoped_lock lock(mutex_);
  connect(peer);
  return nullptr;
}

void Peers::connect(int peer) {
  Peer& state = peers_[peer];
  if (state.open || std::exchange(state.wanted, true) || members_.empty() || !connector_) return;
  state.deadline = Clock::now() + 2 * kConnectTimeout;
  const Member& member = members_[peer];
  const std::string address =
      member.host == members_[rank_].host ? member.local_address : member.tcp_address;
  const auto dial = [&](std::optional<Use> use) {
    connector_->dial(
        address, encode(Greeting{member.local_address, rank_, use}), network_, kConnectTimeout,
        [=, this](std::unique_ptr<bulk::Pipe> pipe, const std::string& reason) {
          if (pipe && use) install(peer, *use, std::move(pipe));
          if (reason.empty() || peers_[peer].open) return;
          note_end(peer, text("has ended, or cannot be reached at ", address, ": ", reason));
        });
  };
  if (rank_ > peer) return dial({});
  dial(Use::collectives);
  dial(Use::point_to_point);
}

void Peers::admit(const std::string& bytes, std::unique_ptr<bulk::Pipe> pipe) {
  const auto greeting = decode<Greeting>(bytes);
  std::unique_lock lock(mutex_);
  if (greeting.to != address_ || greeting.from < 0 || greeting.from >= ranks() ||
      greeting.from == rank_ || greeting.use > Use::point_to_point) {
    return;
  }
  if (!greeting.use) return connect(greeting.from);
  lock.unlock();
  install(greeting.from, *greeting.use, std::move(pipe));
}

void Peers::install(int peer, Use use, std::unique_ptr<bulk::Pipe> pipe) {
  const std::scoped_lock lock(mutex_);
  Peer& state = peers_[peer];
  if (state.open) return;
  state.pipes[static_cast<std::size_t>(use)] = std::move(pipe);
  if (!state.pipes[0] || !state.pipes[1]) return;
  state.open = true;
  arrivals_.push_back(peer);
  wake();
}

std::vector<int> Peers::take_arrivals() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(arrivals_, {});
}

void Peers::expire() {
  const Instant now = Clock::now();
  for (int peer = 0; peer < ranks(); ++peer) {
    if (const std::scoped_lock lock(mutex_); peers_[peer].open || now < peers_[peer].deadline)
      continue;
    note_end(peer, text("has ended, or cannot reach ", name(rank_)));
  }
}

void Peers::note_end(int peer, const std::string& what, std::optional<std::uint64_t> collectives) {
  const std::scoped_lock lock(mutex_);
  if (!ends_.try_emplace(peer, End{Clock::now(), text(name(peer), " ", what), collectives}).second)
    return;
  any_ended_ = true;
  wake();
}

std::map<int, Peers::End> Peers::ends() const {
  const std::scoped_lock lock(mutex_);
  return ends_;
}

void Peers::expect_culprit(Instant by) {
  const std::scoped_lock lock(mutex_);
  if (by >= culprit_due_.load()) return;
  culprit_due_ = by;
  wake();
}

void Peers::demand_culprit(int peer, Duration within) {
  const std::scoped_lock lock(mutex_);
  demands_[peer] = within;
  wake();
}

std::map<int, Duration> Peers::take_demands() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(demands_, {});
}

void Peers::fail(const std::string& why) {
  const std::scoped_lock lock(mutex_);
  if (failed_) return;
  failure_ = why;
  failed_ = true;
  wake();
}

std::string Peers::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

std::optional<int> Peers::lost_peer() const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [peer, end] : ends_) {
    if (!end.collectives && end.how == failure_) return peer;
  }
  return {};
}

void Peers::wake() const {
  for (const bulk::Waiter& waiter : waiters_) waiter.wake();
}

}  // namespace monarch::collective
