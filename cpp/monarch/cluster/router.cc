#include "monarch/cluster/router.h"

#include "monarch/wire/codec.h"

namespace monarch::cluster {
namespace {

// One sender's large messages to one inbox follow each other, and others' mostly pass them.
std::uint64_t stream_key(const Content& content) {
  const auto* letter = std::get_if<Letter>(&content);
  if (letter == nullptr) return 0;
  const Header& header = letter->header;
  const auto* to = letter->to ? std::get_if<ProcId>(&*letter->to) : nullptr;
  return static_cast<std::uint64_t>(header.kind == Kind::reply ? header.sender : header.inbox) +
         (7ULL * letter->from.rank) + (to != nullptr ? 4ULL * to->rank : 0);
}

}  // namespace

Receipt Router::receipt(std::function<void()> action) {
  return {due_.get(), [due = due_, action = std::move(action)](void*) mutable {
            due->push_back(std::move(action));
          }};
}

void Router::errand(const LinkId& from, Errand errand, Content content, Buffer body) {
  // Its sender cannot reuse the memory of a large body until then.
  const bool at_once = body.size() >= Link::kFrameBytes;
  listener_.arrived(from, errand,
                    {std::make_shared<const Content>(std::move(content)), std::move(body),
                     receipt([this, from, ticket = errand.ticket, at_once] {
                       if (!neighbours_.has_left()) neighbours_.report_done(from, ticket, at_once);
                     })});
}

Ranges Router::others(const Ranges& hosts) const {
  if (neighbours_.has_left()) return {};
  return hosts.without(Ranges::only(neighbours_.self().host)).without(neighbours_.roster().dead());
}

std::vector<Router::Part> Router::split(const Ranges& hosts, const Parcel& parcel) const {
  std::vector<Part> parts;
  Ranges rest = others(hosts);
  for (const auto& [below, link] : neighbours_.routes().down) {
    if (rest.empty()) break;
    Ranges some = rest.within(below);
    if (some.empty()) continue;
    rest = rest.without(some);
    parts.push_back({std::move(some), parcel, link});
  }
  if (!rest.empty()) parts.push_back({std::move(rest), parcel, neighbours_.routes().up});
  return parts;
}

void Router::hand_on(Part part, bool retraces) {
  const std::uint64_t ticket = ++last_ticket_;
  if (part.link) {
    const Content& content = *part.parcel.content;
    neighbours_.send(*part.link, {ticket, part.hosts, retraces}, encode(content), part.parcel.body,
                     stream_key(content));
  }
  parts_.emplace_hint(parts_.end(), ticket, std::move(part));
}

void Router::send(const Ranges& hosts, const Parcel& parcel) {
  for (Part& part : split(hosts, parcel)) hand_on(std::move(part));
}

void Router::send_across(const Ranges& hosts, const Parcel& parcel) {
  const Roster& roster = neighbours_.roster();
  const auto try_shortcut = [&](const Ranges& some, HostIndex top) {
    const bool single = some.count() == 1;
    const bool usable = single || (top != neighbours_.self().host && roster.relays(top));
    const auto link = usable ? neighbours_.shortcut(single ? some.first() : top) : std::nullopt;
    if (link) hand_on({some, parcel, link});
    return link.has_value();
  };
  Ranges rest = others(hosts);
  if (rest.count() == 1) return try_shortcut(rest, 0) ? void() : send(rest, parcel);
  Ranges elsewhere = rest;
  for (const auto& [below, link] : neighbours_.routes().down) elsewhere = elsewhere.without(below);
  for (const auto& [top, subtree] : roster.tops(elsewhere)) {
    const Ranges some = elsewhere.within(subtree);
    if (try_shortcut(some, top)) rest = rest.without(some);
  }
  send(rest, parcel);
}

void Router::send_back(const LinkId& link, HostIndex host, const Parcel& parcel) {
  const Ranges hosts = others(Ranges::only(host));
  if (hosts.empty() || !neighbours_.is_healthy(link)) return send(hosts, parcel);
  hand_on({hosts, parcel, link}, true);
}

void Router::routes_changed() {
  std::vector<Part> moved;
  for (auto entry = parts_.begin(); entry != parts_.end();) {
    Part& old = entry->second;
    if (old.link && neighbours_.is_healthy(*old.link) && !others(old.hosts).empty()) {
      ++entry;
      continue;
    }
    bool stays = false;
    for (Part& part : split(old.hosts, old.parcel)) {
      stays |= part.link == old.link;
      part.link == old.link ? void(old.hosts = part.hosts) : moved.push_back(std::move(part));
    }
    entry = stays ? std::next(entry) : parts_.erase(entry);
  }
  for (Part& part : moved) hand_on(std::move(part));
}

void Router::settle() {
  while (!due_->empty()) {
    for (const auto& action : std::exchange(*due_, {})) action();
  }
  neighbours_.write_out();
}

}  // namespace monarch::cluster
