#include "monarch/elastic/coordinator.h"

#include <algorithm>

#include "monarch/base/check.h"

namespace monarch::elastic {

namespace {

using namespace std::chrono_literals;

// A host that answers within this time keeps its ranks. One that is being replaced takes longer.
constexpr Duration kHostGrace = 1s;
constexpr Duration kFailedCaptureDelay = 60s;
constexpr Duration kBackoffMax = 30s;
constexpr std::uint32_t kLinkFailuresMax = 3;
constexpr Duration kHoldOut = 10min;

Duration divided(Duration duration, double share) {
  return std::chrono::duration_cast<Duration>(duration / share);
}

}  // namespace

ElasticCoordinator::ElasticCoordinator(const Settings& settings, Instant now)
    : settings_(settings), ledger_(settings.patience), hosts_(settings.hosts, {.since = now}) {
  MONARCH_CHECK(settings.hosts_wanted > 0 && settings.hosts_wanted <= settings.hosts);
}

Instruction ElasticCoordinator::next(Instant now) {
  MONARCH_CHECK(phase_ != Phase::starting && capturing_ == 0);
  review(now);
  if (!failure_.empty()) return fail(failure_);
  if (awaits_host(now)) return {};
  // The ranks of a host without a store are most likely dead too, and could take no snapshot.
  if (!has_stores() && ledger_.newest() != 0) phase_ = Phase::down;
  if (phase_ == Phase::down) return recover(now);
  // No step is made, or made again, while a loss has left a part with fewer copies than it can
  // have.
  if (!ledger_.is_empty() && ledger_.replicated() == 0) return {};
  if (phase_ == Phase::restored) return {.action = Action::redo};
  return protect(now);
}

Instruction ElasticCoordinator::recover(Instant now) {
  const SnapshotId snapshot = ledger_.newest();
  if (has_started_ && snapshot == 0 && !settings_.has_checkpoints) {
    return fail(cannot_capture_
                    ? "no snapshot of its state could be taken, and there is no checkpoint_dir"
                    : "a part of its state was lost with all its copies, and there is no "
                      "checkpoint_dir");
  }
  if (now < restart_at_) return {};
  std::vector<HostIndex> hosts = best_hosts();
  if (!has_started_ && hosts.size() < settings_.hosts_wanted) hosts.clear();
  if (!hosts.empty()) {
    if (!has_started_) return start(std::move(hosts), Source::first_weights);
    return start(std::move(hosts), snapshot != 0 ? Source::snapshot : Source::checkpoint);
  }
  const std::string count = std::to_string(hosts_up().size()) + " of " +
                            std::to_string(settings_.hosts_wanted) + " hosts";
  const std::string lack = has_started_ ? "no plan fits on the " + count + " that are left"
                                        : "only " + count + " are there to start on";
  if (std::ranges::find(hosts_, Health::unknown, &Host::health) == hosts_.end())
    return fail(lack + ", and no other will come");
  if (!std::exchange(has_said_it_waits_, true))
    notes_.push_back({.action = Action::note, .text = lack + ", so the trainer waits for more"});
  return {};
}

Instruction ElasticCoordinator::protect(Instant now) {
  if (cannot_capture_ && now >= snapshot_due_) cannot_capture_ = false;
  const bool is_current = of_present_state_ != 0 && ledger_.newest() == of_present_state_;
  const bool is_copying = ledger_.newest() != ledger_.replicated();
  const bool grows = may_grow();
  const bool is_urgent = lacks_snapshot() || grows;

  if (has_stores() && !cannot_capture_) {
    if (is_copying && is_urgent) return {};
    if (!is_copying && !is_current && (is_urgent || now >= snapshot_due_)) {
      has_lost_store_ = false;
      last_opened_ = capturing_ = ledger_.open(rank_hosts_);
      return {.action = Action::capture, .snapshot = capturing_};
    }
    if (grows) return start(best_hosts(), Source::snapshot);
  } else if (ledger_.newest() < oldest_valid_) {
    ledger_.drop_all();
  } else if (lacks_snapshot()) {
    return {};
  }
  if (grows && cannot_capture_ && settings_.has_checkpoints && now >= save_not_before_) {
    if (!is_saved_) return {.action = Action::save};
    ledger_.drop_all();
    return start(best_hosts(), Source::checkpoint);
  }
  // While none can be taken, the ranks are not called back after every step.
  const Duration least = is_copying || !has_stores() ? kHostGrace : Duration{};
  return {.action = Action::proceed, .snapshot_due = std::max(snapshot_due_ - now, least)};
}

Instruction ElasticCoordinator::start(std::vector<HostIndex> hosts, Source source) {
  phase_ = Phase::starting;
  has_said_it_waits_ = false;
  rank_hosts_ = hosts;
  Instruction order{.action = Action::start, .source = source, .hosts = std::move(hosts)};
  if (source == Source::snapshot) {
    order.snapshot = restoring_ = ledger_.newest();
    order.holders = ledger_.holders(restoring_);
    for (std::vector<HostIndex>& holders : order.holders)
      std::ranges::stable_sort(holders, {},
                               [&](HostIndex host) { return hosts_[host].is_left_out; });
  }
  return order;
}

Instruction ElasticCoordinator::fail(const std::string& text) {
  failure_ = text;
  return {.action = Action::fail, .text = text};
}

std::vector<Instruction> ElasticCoordinator::take_background(Instant now) {
  review(now);
  std::vector<Instruction> orders = ledger_.take_orders();
  for (Instruction& note : std::exchange(notes_, {})) orders.push_back(std::move(note));
  return orders;
}

void ElasticCoordinator::review(Instant now) {
  for (Host& host : hosts_) host.is_left_out &= now < host.may_return_at;
  // While a store is starting, a part with one copy must not pass for one that can have no more.
  if (awaits_host(now) && hosts_up().size() < 2) return;
  ledger_.review(hosts_up(), restoring_, now);
}

bool ElasticCoordinator::wants_pause() const {
  const bool is_unprotected = lacks_snapshot() || !has_stores();
  return !cannot_capture_ && (is_unprotected || may_grow());
}

void ElasticCoordinator::set_health(HostIndex host, Health health, Instant now) {
  hosts_.at(host).health = health;
  hosts_[host].since = now;
  has_lost_store_ |= std::ranges::binary_search(rank_hosts_, host);
  ledger_.lose(host);
}

void ElasticCoordinator::copied(SnapshotId id, std::uint32_t part, HostIndex to, bool succeeded,
                                Duration cost, Instant now) {
  ledger_.copied(id, part, to, succeeded, now);
  if (!cannot_capture_) snapshot_due_ += divided(cost, settings_.snapshot_share);
}

void ElasticCoordinator::ranks_lost(Instant now, const std::vector<Link>& bad_links) {
  phase_ = Phase::down;
  restoring_ = capturing_ = 0;
  ledger_.abandon();
  for (const auto& [one, other] : bad_links) {
    if (one != other) ++complaints_[std::minmax(one, other)];
  }
  link_failures_ += bad_links.empty() ? 0 : 1;
  const bool has_lasted = link_failures_ >= kLinkFailuresMax || setbacks_ >= settings_.max_restarts;
  if (has_lasted && !complaints_.empty()) leave_one_end_out(now);
  if (++setbacks_ > settings_.max_restarts && failure_.empty())
    failure_ = "its procs were lost " + std::to_string(setbacks_) + " times in a row";
  // A fault that comes again at once may be one that passes, such as a link that is down.
  const Duration backoff = setbacks_ < 3 ? Duration{} : 1s * (1 << std::min(setbacks_ - 3, 5U));
  restart_at_ = now + std::min(backoff, kBackoffMax);
}

// A rank that gives up closes its pipes, so some complaints name links that are well. The bad one
// is named every time, and so most often.
void ElasticCoordinator::leave_one_end_out(Instant now) {
  const auto count_of = [](const auto& entry) { return entry.second; };
  const auto [one, other] = std::ranges::max_element(complaints_, {}, count_of)->first;
  const auto blame = [&](HostIndex end) {
    std::uint32_t total = 0;
    for (const auto& [ends, count] : complaints_)
      total += ends.first == end || ends.second == end ? count : 0;
    return total;
  };
  const HostIndex index = blame(one) > blame(other) ? one : other;
  complaints_.clear();
  link_failures_ = 0;
  Host& host = hosts_[index];
  if (host.is_left_out) return;  // no plan fits without it
  host.is_left_out = true;
  host.may_return_at = now + kHoldOut * (1 << std::min(host.times_left_out++, 4U));
  setbacks_ = 0;
  notes_.push_back({.action = Action::note,
                    .text = "the link between hosts " + std::to_string(one) + " and " +
                            std::to_string(other) + " keeps failing, so host " +
                            std::to_string(index) + " is left out for now"});
}

void ElasticCoordinator::completed(bool has_changed, bool is_repeatable) {
  setbacks_ = link_failures_ = 0;
  complaints_.clear();
  if (!has_changed) return;
  of_present_state_ = 0;
  is_saved_ = false;
  if (!is_repeatable) oldest_valid_ = last_opened_ + 1;
}

void ElasticCoordinator::started() {
  MONARCH_CHECK(phase_ == Phase::starting);
  phase_ = std::exchange(has_started_, true) ? Phase::restored : Phase::running;
  restoring_ = 0;
  cannot_capture_ = false;  // another plan may leave room
}

void ElasticCoordinator::does_not_fit() {
  MONARCH_CHECK(phase_ == Phase::starting);
  phase_ = Phase::down;
  restoring_ = 0;
  unfit_.insert(rank_hosts_.size());
}

void ElasticCoordinator::redone() {
  MONARCH_CHECK(phase_ == Phase::restored);
  phase_ = Phase::running;
}

void ElasticCoordinator::captured(Duration cost, Instant now) {
  MONARCH_CHECK(capturing_ != 0);
  ledger_.captured();
  of_present_state_ = std::exchange(capturing_, 0);
  snapshot_due_ = now + divided(cost, settings_.snapshot_share) - cost;
}

void ElasticCoordinator::capture_failed(Instant now) {
  MONARCH_CHECK(capturing_ != 0);
  capturing_ = 0;
  ledger_.abandon();
  // If a store has died meanwhile, that was the cause, and its successor will do.
  cannot_capture_ = !has_lost_store_;
  if (cannot_capture_) snapshot_due_ = now + kFailedCaptureDelay;
}

void ElasticCoordinator::saved(bool succeeded, Instant now) {
  is_saved_ = succeeded;
  if (!succeeded) save_not_before_ = now + kFailedCaptureDelay;
}

std::vector<HostIndex> ElasticCoordinator::hosts_up() const {
  std::vector<HostIndex> up;
  for (HostIndex host = 0; host < hosts_.size(); ++host) {
    if (hosts_[host].health == Health::up) up.push_back(host);
  }
  return up;
}

std::vector<HostIndex> ElasticCoordinator::best_hosts() const {
  const auto trimmed = [&](std::vector<HostIndex> hosts) {
    while (hosts.size() > settings_.hosts_wanted || unfit_.contains(hosts.size())) hosts.pop_back();
    return hosts;
  };
  std::vector<HostIndex> well = hosts_up();
  std::erase_if(well, [&](HostIndex host) { return hosts_[host].is_left_out; });
  well = trimmed(std::move(well));
  const bool is_enough = has_started_ ? !well.empty() : well.size() == settings_.hosts_wanted;
  return is_enough ? well : trimmed(hosts_up());
}

bool ElasticCoordinator::awaits_host(Instant now) const {
  return std::ranges::any_of(hosts_, [&](const Host& host) {
    return host.health == Health::starting ||
           (host.health == Health::unknown && now - host.since < kHostGrace);
  });
}

bool ElasticCoordinator::has_stores() const {
  return std::ranges::all_of(rank_hosts_,
                             [&](HostIndex host) { return hosts_[host].health == Health::up; });
}

bool ElasticCoordinator::may_grow() const { return best_hosts().size() > rank_hosts_.size(); }

bool ElasticCoordinator::lacks_snapshot() const { return ledger_.replicated() < oldest_valid_; }

}  // namespace monarch::elastic
