#include "monarch/sim/sharded_training.h"

#include <algorithm>

namespace monarch::sim {

namespace {

constexpr Duration kCommandTime = std::chrono::milliseconds(400);
constexpr Duration kCaptureTime = std::chrono::milliseconds(30);
constexpr Duration kHostReportDelayMax = std::chrono::seconds(10);

std::uint64_t state_after(std::uint64_t state, std::uint64_t command) {
  return state * 1000003 + command + 1;
}

std::uint64_t state_of(std::uint64_t commands) {
  std::uint64_t state = 0;
  for (std::uint64_t command = 0; command < commands; ++command)
    state = state_after(state, command);
  return state;
}

}  // namespace

using elastic::Action;
using elastic::Health;
using elastic::HostIndex;
using elastic::Instruction;

ShardedTraining::ShardedTraining(std::uint64_t seed, const elastic::Settings& settings)
    : timeline(seed, {}), settings_(settings), coordinator_(settings, {}), hosts_(settings.hosts) {
  for (HostIndex host = 0; host < settings.hosts; ++host) start_store(host);
}

void ShardedTraining::run(std::uint64_t commands,
                          std::function<void(std::uint64_t)> inject_faults) {
  if (!settle()) return;
  inject_faults_ = std::move(inject_faults);
  while (completed_ < commands) {
    if (!settle()) return;
    check_protection();
    if (state_ != state_of(completed_)) violations.emplace_back("a command met a wrong state");
    if (!work(kCommandTime)) continue;
    state_ = state_after(state_, applied_++);
    const bool is_repeatable = ++completed_ % 29 != 0;  // the others are like a `load`
    coordinator_.completed(true, is_repeatable);
    if (is_repeatable) continue;
    if (!settle()) return;
    repeatable_from_ = completed_;
  }
}

bool ShardedTraining::settle() {
  const Instant deadline = timeline.now() + std::chrono::hours(1);
  while (timeline.now() < deadline) {
    const Instruction order = coordinator_.next(timeline.now());
    if (order.action == Action::proceed) return true;
    if (order.action == Action::fail) {
      failure = order.text;
      return false;
    }
    obey(order);
  }
  violations.emplace_back("it hangs");
  return false;
}

void ShardedTraining::obey(const Instruction& order) {
  switch (order.action) {
    case Action::start:
      return start(order);
    case Action::capture:
      return capture(order);
    case Action::redo:
      for (; applied_ < completed_; ++applied_) {
        if (!work(kCommandTime)) return;
        state_ = state_after(state_, applied_);
      }
      return coordinator_.redone();
    case Action::save:
      if (work(kCommandTime)) coordinator_.saved(true, timeline.now());
      return;
    default:
      return pass(std::chrono::milliseconds(100));
  }
}

void ShardedTraining::start(const Instruction& order) {
  rank_hosts = order.hosts;
  are_ranks_alive_ =
      std::ranges::all_of(rank_hosts, [&](HostIndex host) { return hosts_[host].is_alive; });
  if (!work(kCommandTime)) return;
  if (rank_hosts.size() < hosts_min) return coordinator_.does_not_fit();
  ++starts[order.source];
  applied_ = order.source == elastic::Source::snapshot ? taken_.at(order.snapshot).commands : 0;
  state_ = state_of(0);
  if (order.source == elastic::Source::snapshot && applied_ < repeatable_from_)
    violations.emplace_back("a snapshot was used that is too old");
  for (std::uint32_t part = 0; part < order.holders.size(); ++part) {
    const auto& held = hosts_[order.holders[part].front()].parts;
    const auto found = held.find({order.snapshot, part});
    if (found == held.end()) {
      are_ranks_alive_ = false;  // the read has failed
    } else if (state_ = found->second; state_ != state_of(applied_)) {
      violations.emplace_back("a part is of another step");
    }
    if (!work(kCaptureTime)) return;
  }
  coordinator_.started();
}

void ShardedTraining::capture(const Instruction& order) {
  taken_[order.snapshot] = {applied_, rank_hosts.size()};
  bool has_failed = !has_room;
  for (std::uint32_t part = 0; part < rank_hosts.size() && has_room; ++part) {
    if (!work(kCaptureTime / rank_hosts.size())) return;
    Host& host = hosts_[rank_hosts[part]];
    if (host.has_store) host.parts[{order.snapshot, part}] = state_;
    has_failed |= !host.has_store;
  }
  capture_time += kCaptureTime;
  if (!has_failed) return coordinator_.captured(kCaptureTime, timeline.now());
  // The driver asks each store whether it lives before it blames anything else.
  const auto is_in_doubt = [](const Host& host) {
    return host.reported == Health::up && !host.has_store;
  };
  while (std::ranges::any_of(hosts_, is_in_doubt)) pass(kCaptureTime);
  coordinator_.capture_failed(timeline.now());
}

void ShardedTraining::copy(const Instruction& order) {
  report_later(order.to, kCaptureTime + timeline.jitter(kCommandTime), [this, order] {
    const PartKey key{order.snapshot, order.part};
    const auto& held = hosts_[order.from].parts;
    const bool succeeds = held.contains(key) && hosts_[order.to].has_store &&
                          !bad_links.contains(std::minmax(order.from, order.to));
    if (succeeds) hosts_[order.to].parts[key] = held.at(key);
    coordinator_.copied(order.snapshot, order.part, order.to, succeeds, {}, timeline.now());
  });
}

bool ShardedTraining::work(Duration duration) {
  pass(duration);
  const auto has_ranks = [&](HostIndex host) {
    return std::ranges::binary_search(rank_hosts, host);
  };
  std::vector<elastic::Link> complaints;
  for (const auto& [one, other] : bad_links) {
    if (has_ranks(one) && has_ranks(other)) complaints.emplace_back(one, other);
  }
  if (are_ranks_alive_ && complaints.empty()) return true;
  are_ranks_alive_ = false;
  // Ending the ranks takes until their hosts have answered, or have been reported.
  const auto is_in_doubt = [&](HostIndex host) {
    return !hosts_[host].is_alive && hosts_[host].reported != Health::unknown &&
           hosts_[host].reported != Health::gone;
  };
  while (std::ranges::any_of(rank_hosts, is_in_doubt)) pass(kCommandTime);
  coordinator_.ranks_lost(timeline.now(), complaints);
  return false;
}

void ShardedTraining::pass(Duration duration) {
  timeline.run_until(duration, [&] {
    if (inject_faults_) inject_faults_(points++);
    for (const Instruction& order : coordinator_.take_background(timeline.now())) {
      if (order.action == Action::copy) copy(order);
      if (order.action == Action::note) notes.push_back(order.text);
      if (order.action != Action::drop) continue;
      for (Host& host : hosts_)
        std::erase_if(host.parts,
                      [&](const auto& each) { return each.first.first == order.snapshot; });
    }
    return false;
  });
}

void ShardedTraining::check_protection() {
  std::size_t up = 0;
  std::map<PartKey, std::size_t> copies;
  for (const Host& host : hosts_) {
    if (host.reported == Health::up && !host.has_store) return;  // the news is on its way
    up += host.has_store ? 1 : 0;
    for (const auto& [key, state] : host.parts) ++copies[key];
  }
  const auto is_safe = [&](const auto& snapshot) {
    for (std::uint32_t part = 0; part < snapshot.second.parts; ++part) {
      if (copies[{snapshot.first, part}] < std::min<std::size_t>(up, 2)) return false;
    }
    return true;
  };
  const bool may_lack = !has_room || !notes.empty() || !are_ranks_alive_;
  if (!may_lack && std::ranges::none_of(taken_, is_safe))
    violations.emplace_back("a command began while a part lacked its second copy");
}

void ShardedTraining::kill_store(HostIndex host) {
  if (!hosts_[host].is_alive) return;
  hosts_[host].has_store = false;
  hosts_[host].parts.clear();
  ++hosts_[host].life;
  report_later(host, timeline.jitter(kCaptureTime), [this, host] {
    report(host, Health::unknown);
    start_store(host);
  });
}

void ShardedTraining::lose_host(HostIndex host, std::optional<Duration> returns_after) {
  if (!hosts_[host].is_alive) return;
  kill_store(host);
  hosts_[host].is_alive = false;
  ++hosts_[host].life;
  are_ranks_alive_ &= std::ranges::find(rank_hosts, host) == rank_hosts.end();
  report_later(host, timeline.jitter(kHostReportDelayMax), [this, host, returns_after] {
    report(host, returns_after ? Health::unknown : Health::gone);
    if (returns_after) report_later(host, *returns_after, [this, host] { start_store(host); });
  });
}

void ShardedTraining::start_store(HostIndex host) {
  hosts_[host].is_alive = true;
  report(host, Health::starting);
  report_later(host, timeline.jitter(kCommandTime), [this, host] {
    hosts_[host].has_store = true;
    report(host, Health::up);
  });
}

void ShardedTraining::report(HostIndex host, Health health) {
  hosts_[host].reported = health;
  coordinator_.set_health(host, health, timeline.now());
}

// The action is left out if the host's store dies first.
void ShardedTraining::report_later(HostIndex host, Duration delay, std::function<void()> action) {
  timeline.after(delay, [this, host, life = hosts_[host].life, action = std::move(action)] {
    if (hosts_[host].life == life) action();
  });
}

}  // namespace monarch::sim
