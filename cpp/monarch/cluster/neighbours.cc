#include "monarch/cluster/neighbours.h"

#include <algorithm>

#include "monarch/base/recent.h"
#include "monarch/wire/codec.h"

namespace monarch::cluster {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kSmallBytes = 4096;
constexpr Duration kDialTimeoutMin = 1s;
constexpr Duration kFirstDialTimeout = 10s;

Failure cut_off(std::string report) { return {.cause = Cause::died, .report = std::move(report)}; }

}  // namespace

Neighbours::Neighbours(GatewayEnvironment& environment, Listener& listener, HostId job,
                       HostIncarnation self, Duration liveness_timeout)
    : environment_(environment),
      listener_(listener),
      job_(job),
      self_(self),
      liveness_timeout_(liveness_timeout),
      root_heard_(environment.now()) {}

Neighbours::Neighbour& Neighbours::dial_if_new(const HostIncarnation& peer) {
  const LinkId id{peer, true};
  if (Neighbour* known = find(neighbours_, id)) return *known;
  const control::Group& group = *membership_.group(peer.host);
  tick_by(environment_.now());
  const PeerLiveness liveness(environment_.now(), group.liveness_timeout, group.attach_timeout);
  return neighbours_.emplace(id, Neighbour{liveness}).first->second;
}

void Neighbours::dial(const LinkId& id, Neighbour& neighbour) {
  const PeerLiveness& liveness = neighbour.liveness;
  neighbour.state = State::dialling;
  environment_.dial(id, membership_.address(id.peer.host),
                    {job_, self_, id.peer, liveness.may_open(), liveness.timeouts().timeout,
                     ++neighbour.attempt, neighbour.link.received(), membership_.size()},
                    liveness.is_attaching()
                        ? kFirstDialTimeout
                        : std::max(liveness.timeouts().redial(), kDialTimeoutMin));
}

Answer Neighbours::admit(const Greeting& greeting) {
  if (left_ || self_.host == 0) return {Admission::unknown_incarnation};
  if (membership_.has_ended(greeting.from)) return {Admission::dialler_dead};
  const LinkId id{greeting.from, false};
  Neighbour& neighbour =
      neighbours_.try_emplace(id, Neighbour{PeerLiveness(environment_.now(), liveness_timeout_)})
          .first->second;
  if (greeting.attempt <= neighbour.attempt) return {Admission::outdated};
  neighbour.attempt = greeting.attempt;
  connect(id, neighbour, greeting.received, greeting.log_size);
  return {Admission::admitted, neighbour.link.received(), membership_.size()};
}

void Neighbours::answered(const LinkId& id, const Answer& answer) {
  if (answer.admission == Admission::admitted) {
    neighbours_.at(id).host_name = answer.host_name;
    return connect(id, neighbours_.at(id), answer.received, answer.log_size);
  }
  environment_.hang_up(id);
  const bool unknown = answer.admission == Admission::unknown_incarnation;
  dial_failed(id, unknown ? DialError::gone : DialError::unreachable,
              unknown ? "its worker was restarted, or gave up on this job" : "it refused the link");
  if (answer.admission == Admission::dialler_dead) leave(cut_off("it was declared dead"));
}

void Neighbours::connect(const LinkId& id, Neighbour& neighbour, std::uint64_t received,
                         std::uint32_t log_size) {
  try {
    neighbour.link.resume(received);
  } catch (const Error& error) {
    return give_up(id, neighbour, error.what());
  }
  neighbour.state = State::connected;
  neighbour.liveness.connected(environment_.now());
  neighbour.told = std::max(neighbour.told, log_size);
  send_log(id, neighbour);
  for (auto& [item, stream] : std::exchange(neighbour.backlog, {})) {
    neighbour.link.send(std::move(item), stream);
  }
  unwritten_.insert(id);
  routes_stale_ = true;
  tick_by(environment_.now());
}

void Neighbours::dial_failed(const LinkId& id, DialError dial_error, const std::string& reason) {
  Neighbour& neighbour = neighbours_.at(id);
  neighbour.state = State::idle;
  neighbour.liveness.dial_failed(environment_.now(), dial_error, reason);
  tick_by(environment_.now());
}

void Neighbours::disconnected(const LinkId& id, const std::string& reason) {
  Neighbour& neighbour = neighbours_.at(id);
  neighbour.state = State::idle;
  neighbour.liveness.disconnected(environment_.now(), reason);
  tick_by(environment_.now());
}

// The peer has the key, so this is a bug or a lack of memory. Resuming would only repeat it.
void Neighbours::give_up(const LinkId& id, Neighbour& neighbour, const std::string& reason) {
  environment_.hang_up(id);
  neighbour.state = State::idle;
  if (self_.host != 0) return leave(cut_off("it could not take a message: " + reason));
  report_failure(id, neighbour, "sent what the controller could not take: " + reason);
}

void Neighbours::receive(const LinkId& id, std::string_view bytes) {
  const Instant now = environment_.now();
  const bool overslept = tick_due_ < now - LivenessTimeouts{liveness_timeout_}.redial();
  if (overslept && self_.host != 0 && !left_) return tick();
  Neighbour& neighbour = neighbours_.at(id);
  neighbour.liveness.heard(now);
  if (neighbour.suspect) tick_by(now);
  try {
    for (ResumableLink::Item& item : neighbour.link.read(
             bytes, std::bind_front(&GatewayEnvironment::allocate, &environment_))) {
      take(id, neighbour, std::move(item));
    }
  } catch (const std::exception& error) {
    return give_up(id, neighbour, error.what());
  }
  // Any bytes from the controller count, since a beat can wait long behind others on a slow link.
  const auto age = id.peer.host == 0 ? Duration(0) : neighbour.link.take_age();
  if (age && std::ranges::count(routes_.ancestors, id.peer.host) != 0) {
    root_heard_ = std::max(root_heard_, now - *age);
  }
  if (neighbour.link.owes_count()) beat(id, neighbour);
  if (neighbour.drop_at != kNever) tick_by(now);
}

void Neighbours::take(const LinkId& id, Neighbour& neighbour, ResumableLink::Item item) {
  if (neighbour.drop_at != kNever) return;
  Reader reader(item.head);
  auto item_header = reader.get<LinkItemHeader>();
  for (const std::uint64_t forward_id : item_header.done) listener_.done(forward_id);
  if (auto* forward_request = std::get_if<ForwardRequest>(&item_header.item)) {
    return listener_.forward_requested(id, std::move(*forward_request), reader.get<Content>(),
                                       std::move(item.body));
  }
  auto& log_append = std::get<LogAppend>(item_header.item);
  if (log_append.entries.empty()) return;
  if (log_append.first > membership_.size() ||
      (self_.host == 0 && log_append.first + log_append.entries.size() > membership_.size()))
    throw Error(Code::protocol, "news out of turn");
  neighbour.told =
      std::max<std::uint32_t>(neighbour.told, log_append.first + log_append.entries.size());
  beat(id, neighbour);  // in case it waits to hang up
  learn(std::move(log_append));
}

void Neighbours::record(Entry entry) { learn({membership_.size(), {std::move(entry)}}); }

void Neighbours::learn(LogAppend log_append) {
  const std::uint32_t before = membership_.size();
  for (std::size_t i = before - log_append.first; i < log_append.entries.size(); ++i) {
    membership_.append(std::move(log_append.entries[i]));
  }
  if (membership_.size() == before) return;
  for (auto& [id, neighbour] : neighbours_) {
    send_log(id, neighbour);
    if (membership_.has_ended(id.peer)) begin_closing(neighbour);
  }
  plan_routes();
  for (std::uint32_t i = before; i < membership_.size() && !left_; ++i) {
    const auto* death = std::get_if<HostsDead>(&membership_.log()[i]);
    if (death == nullptr) continue;
    const bool own =
        death->hosts.contains(self_.host) && (death->spare == 0 || i >= self_.generation);
    if (own) {
      leave(death->failure);
    } else {
      listener_.hosts_died(*death, i);
    }
  }
}

void Neighbours::send_log(const LinkId& id, Neighbour& neighbour) {
  if (!neighbour.liveness.has_met() || neighbour.told >= membership_.size()) return;
  const auto& log = membership_.log();
  const LogAppend log_append{neighbour.told, {log.begin() + neighbour.told, log.end()}};
  neighbour.told = membership_.size();
  queue(id, neighbour, {encode(LinkItemHeader{{}, log_append}), {}}, 0);
}

void Neighbours::leave(const Failure& why) {
  if (std::exchange(left_, true)) return;
  for (auto& [id, neighbour] : neighbours_) begin_closing(neighbour);
  plan_routes();
  environment_.leave(why);
}

void Neighbours::begin_closing(Neighbour& neighbour) {
  neighbour.drop_at = std::min(neighbour.drop_at, environment_.now() + kCloseDelay);
  tick_by(environment_.now());
}

void Neighbours::send(const LinkId& id, const ForwardRequest& forward_request,
                      const std::string& content, Buffer body, std::uint64_t stream_key) {
  Neighbour& neighbour = neighbours_.at(id);
  const bool small = content.size() + body.size() <= kSmallBytes;
  // Acknowledgements would wait behind a large item, and with it.
  const LinkItemHeader item_header{
      small ? std::exchange(neighbour.done, {}) : decltype(LinkItemHeader::done)(),
      forward_request};
  queue(id, neighbour, {encode(item_header) + content, std::move(body)},
        small ? 0 : 1 + (stream_key % (ResumableLink::kStreams - 1)));
}

void Neighbours::queue(const LinkId& id, Neighbour& neighbour, ResumableLink::Item item,
                       std::uint32_t stream) {
  if (!neighbour.liveness.has_met())
    return void(neighbour.backlog.emplace_back(std::move(item), stream));
  neighbour.link.send(std::move(item), stream);
  unwritten_.insert(id);
}

void Neighbours::report_done(const LinkId& id, std::uint64_t forward_id, bool at_once) {
  Neighbour* neighbour = find(neighbours_, id);
  if (neighbour == nullptr) return;
  neighbour->done.push_back(forward_id);
  if (at_once) {
    send_acks(id, *neighbour);
  } else {
    tick_by(environment_.now() + kAckDelay);
  }
}

void Neighbours::send_acks(const LinkId& id, Neighbour& neighbour) {
  if (neighbour.done.empty()) return;
  queue(id, neighbour, {encode(LinkItemHeader{std::exchange(neighbour.done, {}), LogAppend{}}), {}},
        0);
}

void Neighbours::beat(const LinkId& id, Neighbour& neighbour) {
  neighbour.link.beat(self_.host == 0 ? Duration(0) : environment_.now() - root_heard_);
  unwritten_.insert(id);
}

void Neighbours::write_out() {
  for (const LinkId& id : std::exchange(unwritten_, {})) {
    Neighbour* neighbour = find(neighbours_, id);
    if (neighbour == nullptr || neighbour->state != State::connected) continue;
    const ResumableLink::Write write = [&](std::string_view bytes) {
      environment_.write(id, bytes);
    };
    while (environment_.has_room(id) && neighbour->link.write_next(write)) {
    }
    environment_.flush(id);
  }
}

void Neighbours::tick_by(Instant when) {
  tick_due_ = std::min(tick_due_, when);
  environment_.tick_by(when);
}

void Neighbours::tick() {
  const Instant now = environment_.now();
  if (now < tick_due_) return environment_.tick_by(tick_due_);
  const Duration late = now - std::exchange(tick_due_, kNever);
  if (self_.host != 0 && !left_) keep_lease(now, late);
  std::erase_if(neighbours_, [&](const auto& entry) {
    const auto& [id, neighbour] = entry;
    const bool useless = neighbour.state != State::connected || neighbour.link.idle();
    if (neighbour.drop_at == kNever || (neighbour.drop_at > now && !useless)) return false;
    environment_.hang_up(id);
    return true;
  });
  // The pause is discounted for all first, because a failure report can lead to a look at any of
  // them.
  for (auto& [id, neighbour] : neighbours_) {
    if (late > neighbour.liveness.timeouts().beat()) neighbour.liveness.discount_pause(late, now);
  }
  for (auto& [id, neighbour] : neighbours_) check_liveness(id, neighbour, now);
  if (routes_stale_) plan_routes();
}

void Neighbours::keep_lease(Instant now, Duration late) {
  const LivenessTimeouts timeouts{liveness_timeout_};
  if (late > timeouts.beat()) root_heard_ = std::min(root_heard_ + late, now);
  // It may have been given up meanwhile. If not, its peers send again what its sockets hold.
  for (auto& [id, neighbour] : neighbours_) {
    if (late < timeouts.redial()) break;
    environment_.hang_up(id);
    disconnected(id, "");
  }
  tick_by(root_heard_ + timeouts.lease());
  if (now - root_heard_ >= timeouts.lease())
    return leave(cut_off("its controller has been silent"));
  if (now < agent_lease_due_) return;
  agent_lease_due_ = now + (timeouts.beat() / 2);
  environment_.tell_agent(control::Lease{timeouts.beat(), LivenessTimeouts::kLeaseBeats});
}

void Neighbours::check_liveness(const LinkId& id, Neighbour& neighbour, Instant now) {
  if (neighbour.drop_at != kNever) return tick_by(neighbour.drop_at);
  PeerLiveness& liveness = neighbour.liveness;
  const bool vacant = membership_.is_vacant(id.peer.host);
  if (vacant) liveness.heard(now);  // its time to answer begins when it has an address
  send_acks(id, neighbour);
  if (liveness.take_beat(now)) beat(id, neighbour);
  tick_by(liveness.next_beat());
  routes_stale_ |=
      std::exchange(neighbour.suspect, liveness.is_suspect(now)) != liveness.is_suspect(now);
  if (!id.outgoing || neighbour.reported || vacant) return;
  const bool doubted =
      liveness.may_have_procs() && (neighbour.suspect || neighbour.state != State::connected);
  if (std::exchange(neighbour.doubted, doubted) != doubted) {
    listener_.report_failure({.reporter = self_,
                              .incarnation = id.peer,
                              .doubt = doubted ? liveness.timeouts().timeout : 0s});
  }
  if (const auto failure_reason = liveness.failure_reason(now))
    return report_failure(id, neighbour, *failure_reason);
  if (neighbour.state == State::connected && liveness.is_stalled(now)) {
    environment_.hang_up(id);
    disconnected(id, "");
  }
  if (neighbour.state != State::idle) return;
  if (liveness.redial_at() <= now) {
    dial(id, neighbour);
  } else {
    tick_by(liveness.redial_at());
  }
}

Failure Neighbours::describe(HostIndex host, const std::string& name, Cause cause,
                             const std::string& what) const {
  return {.cause = cause,
          .report = text(cause == Cause::never_started ? "attach failed: " : "",
                         membership_.is_spare(host) ? "spare host " : "host ",
                         host - membership_.group(host)->first, " (", name,
                         name.empty() ? "" : ", ", membership_.address(host), ") ", what),
          .summary = "was on a host that was lost",
          .host = name};
}

void Neighbours::give_notice() {
  if (!left_)
    listener_.report_failure({.reporter = self_, .incarnation = self_, .doubt = liveness_timeout_});
}

void Neighbours::report_own_exit(const std::string& host_name, Cause cause,
                                 const std::string& what) {
  if (left_ || membership_.group(self_.host) == nullptr) return;
  listener_.report_failure({self_, self_, true, describe(self_.host, host_name, cause, what)});
}

void Neighbours::report_failure(const LinkId& id, Neighbour& neighbour, const std::string& what) {
  neighbour.reported = true;
  const bool attaching = neighbour.liveness.is_attaching();
  Failure why = describe(id.peer.host, neighbour.host_name,
                         attaching ? Cause::never_started : Cause::died, what);
  if (self_.host != 0) {
    why.report += text(". It is dialled by the worker at ", membership_.address(self_.host));
  }
  listener_.report_failure({self_, id.peer, !neighbour.liveness.may_open(), std::move(why)});
}

bool Neighbours::is_healthy(const LinkId& id) const {
  const Neighbour* neighbour = find(neighbours_, id);
  return neighbour != nullptr && !neighbour->suspect && neighbour->drop_at == kNever;
}

std::optional<LinkId> Neighbours::shortcut(HostIndex host) {
  const auto incarnation = membership_.incarnation(host);
  if (host == 0 || !incarnation || left_) return {};
  const control::Group* own = membership_.group(self_.host);
  if (own == nullptr || own->key_fingerprint != membership_.group(host)->key_fingerprint) return {};
  if (const LinkId incoming{*incarnation, false}; is_healthy(incoming)) return incoming;
  dial_if_new(*incarnation);
  return is_healthy({*incarnation, true}) ? std::optional(LinkId{*incarnation, true})
                                          : std::nullopt;
}

void Neighbours::plan_routes() {
  routes_stale_ = false;
  const auto reach = [&](const HostIncarnation& incarnation, PeerLiveness::Duty duty) {
    Neighbour& neighbour = dial_if_new(incarnation);
    neighbour.liveness.assign(duty);
    return !neighbour.suspect;
  };
  const auto health = [&](const LinkId& id) {
    return neighbours_.contains(id) ? std::optional(is_healthy(id)) : std::nullopt;
  };
  routes_ = left_ ? Routes() : Routes::plan(membership_, self_.host, reach, health);
  listener_.routes_changed();
}

}  // namespace monarch::cluster
