#include "monarch/cluster/router.h"

#include "monarch/wire/codec.h"

namespace monarch::cluster {
namespace {

// One sender's large messages to one inbox follow each other, and others' mostly pass them.
std::uint64_t stream_key(const Content& content) {
  const auto* envelope = std::get_if<Envelope>(&content);
  if (envelope == nullptr) return 0;
  const Header& header = envelope->header;
  const auto* to = envelope->to ? std::get_if<ProcId>(&*envelope->to) : nullptr;
  return static_cast<std::uint64_t>(header.kind == Kind::reply ? header.sender : header.inbox) +
         (7ULL * envelope->from.rank) + (to != nullptr ? 4ULL * to->rank : 0);
}

}  // namespace

Receipt Router::receipt(std::function<void()> action) {
  return {due_.get(), [due = due_, action = std::move(action)](void*) mutable {
            due->push_back(std::move(action));
          }};
}

void Router::forward_requested(const LinkId& from, ForwardRequest forward_request, Content content,
                               Buffer body) {
  // Its sender cannot reuse the memory of a large body until then.
  const bool at_once = body.size() >= ResumableLink::kFrameBytes;
  listener_.arrived(from, forward_request,
                    {std::make_shared<const Content>(std::move(content)), std::move(body),
                     receipt([this, from, forward_id = forward_request.forward_id, at_once] {
                       if (!neighbours_.has_left())
                         neighbours_.report_done(from, forward_id, at_once);
                     })});
}

Ranges Router::others(const Ranges& hosts) const {
  if (neighbours_.has_left()) return {};
  return hosts.without(Ranges::only(neighbours_.self().host))
      .without(neighbours_.membership().dead());
}

std::vector<Router::PendingForward> Router::split(const Ranges& hosts,
                                                  const RoutedContent& routed) const {
  std::vector<PendingForward> forwards;
  Ranges rest = others(hosts);
  for (const auto& [below, link] : neighbours_.routes().down) {
    if (rest.empty()) break;
    Ranges some = rest.within(below);
    if (some.empty()) continue;
    rest = rest.without(some);
    forwards.push_back({std::move(some), routed, link});
  }
  if (!rest.empty()) forwards.push_back({std::move(rest), routed, neighbours_.routes().up});
  return forwards;
}

void Router::hand_on(PendingForward pending, bool retraces) {
  const std::uint64_t forward_id = ++last_forward_id_;
  if (pending.link) {
    const Content& content = *pending.routed.content;
    neighbours_.send(*pending.link, {forward_id, pending.hosts, retraces}, encode(content),
                     pending.routed.body, stream_key(content));
  }
  forwards_.emplace_hint(forwards_.end(), forward_id, std::move(pending));
}

void Router::send(const Ranges& hosts, const RoutedContent& routed) {
  for (PendingForward& pending : split(hosts, routed)) hand_on(std::move(pending));
}

void Router::send_across(const Ranges& hosts, const RoutedContent& routed) {
  const MembershipLog& membership = neighbours_.membership();
  const auto try_shortcut = [&](const Ranges& some, HostIndex top) {
    const bool single = some.count() == 1;
    const bool usable = single || (top != neighbours_.self().host && membership.is_forwarder(top));
    const auto link = usable ? neighbours_.shortcut(single ? some.first() : top) : std::nullopt;
    if (link) hand_on({some, routed, link});
    return link.has_value();
  };
  Ranges rest = others(hosts);
  if (rest.count() == 1) return try_shortcut(rest, 0) ? void() : send(rest, routed);
  Ranges elsewhere = rest;
  for (const auto& [below, link] : neighbours_.routes().down) elsewhere = elsewhere.without(below);
  for (const auto& [top, subtree] : membership.tops(elsewhere)) {
    const Ranges some = elsewhere.within(subtree);
    if (try_shortcut(some, top)) rest = rest.without(some);
  }
  send(rest, routed);
}

void Router::send_back(const LinkId& link, HostIndex host, const RoutedContent& routed) {
  const Ranges hosts = others(Ranges::only(host));
  if (hosts.empty() || !neighbours_.is_healthy(link)) return send(hosts, routed);
  hand_on({hosts, routed, link}, true);
}

void Router::routes_changed() {
  std::vector<PendingForward> moved;
  for (auto entry = forwards_.begin(); entry != forwards_.end();) {
    PendingForward& old = entry->second;
    if (old.link && neighbours_.is_healthy(*old.link) && !others(old.hosts).empty()) {
      ++entry;
      continue;
    }
    bool stays = false;
    for (PendingForward& pending : split(old.hosts, old.routed)) {
      stays |= pending.link == old.link;
      if (pending.link == old.link) {
        old.hosts = pending.hosts;
      } else {
        moved.push_back(std::move(pending));
      }
    }
    entry = stays ? std::next(entry) : forwards_.erase(entry);
  }
  for (PendingForward& pending : moved) hand_on(std::move(pending));
}

void Router::run_pending() {
  while (!due_->empty()) {
    for (const auto& action : std::exchange(*due_, {})) action();
  }
  neighbours_.write_out();
}

}  // namespace monarch::cluster
