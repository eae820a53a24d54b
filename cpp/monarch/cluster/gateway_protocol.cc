#include "monarch/cluster/gateway_protocol.h"

#include "monarch/base/recent.h"
#include "monarch/wire/codec.h"

namespace monarch::cluster {

Exchange::Exchange(World& world, HostId job, Seat self, Duration liveness_timeout)
    : world_(world),
      seat_(self),
      self_(gateway_of(host_at(job, self.host))),
      router_(world, *this, job, self, liveness_timeout),
      desk_(world, neighbours(), self_.host,
            [this](const ProcId& to, Message message) { send(self_, to, std::move(message)); }),
      gathers_(world, std::bind_front(&Exchange::pass_on, this)) {}

// Procs of other controllers are reached from this controller's host.
HostIndex Exchange::place(const ProcId& proc) const {
  return of_one_job(proc.host, self_.host) ? index_of(proc.host) : 0;
}

Exchange::Local& Exchange::local(const ProcId& proc) {
  const auto [entry, is_new] = locals_.try_emplace(proc);
  if (!is_new) return entry->second;
  for (const Entry& past : neighbours().roster().log()) {
    const auto* verdict = std::get_if<Verdict>(&past);
    if (verdict != nullptr && verdict->spare == 0) tell_of(proc, *verdict);
  }
  return entry->second;
}

void Exchange::receive(const ProcId& from, Message message) {
  ++activity_;
  Local& sender = local(from);
  if ((message.header.flags & kRelayed) == 0) {
    if (message.header.kind != Kind::heard) return desk_.serve(from, message);
    if (!sender.unheard_spares.empty()) sender.unheard_spares.pop_front();
    return;
  }
  FarEnd to = take_far_end(message);
  if (const auto* one = std::get_if<ProcId>(&to)) {
    if (sender.peers.insert(*one).second) sender.hosts.add(Ranges::only(place(*one)));
    return send(from, *one, std::move(message));
  }
  const Ranges hosts = std::get<Members>(to).host_indices().without(Ranges::only(seat_.host));
  sender.hosts.add(hosts);
  post(from, std::move(to), hosts, std::move(message));
}

void Exchange::send(const ProcId& from, const ProcId& to, Message message) {
  if (place(to) == seat_.host) return hand_over(from, to, std::move(message));
  if (message.header.kind == Kind::reply && gather(from, to, message)) return;
  post(from, to, Ranges::only(place(to)), std::move(message));
}

bool Exchange::gather(const ProcId& from, const ProcId& to, const Message& reply) {
  const Header& header = reply.header;
  const CallKey key{to, header.call};
  if (!gathers_.is_open(key)) return false;
  if (header.status == Status::refused || reply.body.size() > Gathers::kReplyBytesMax) {
    gathers_.add_reply(key, {}, {});
    return false;
  }
  const Receipt receipt = std::make_shared<char>();
  if (Local* sender = find(locals_, from)) {
    auto& gathered = sender->gathered;
    while (!gathered.empty() && gathered.front().under_way.expired()) gathered.pop_front();
    gathered.push_back({to, reply, receipt});
  }
  gathers_.add_reply(
      key, Run{header.rank, 1, header.status, header.flags, std::string(reply.body.view())},
      receipt);
  return true;
}

void Exchange::post(const ProcId& from, std::optional<FarEnd> to, const Ranges& hosts,
                    Message message) {
  if (hosts.empty()) return;
  const Kind kind = message.header.kind;
  std::uint32_t epoch = neighbours().roster().size();
  if (Local* sender = find(locals_, from)) {
    if (!sender->unheard_spares.empty()) epoch = sender->unheard_spares.front();
    // Gathered replies have no place in the order, so copies that have one go ahead of such news.
    for (; Stamper::waits_for_all(kind) && !sender->gathered.empty();
         sender->gathered.pop_front()) {
      const auto& [caller, reply, under_way] = sender->gathered.front();
      if (!under_way.expired()) post(from, caller, Ranges::only(place(caller)), reply);
    }
  }
  Letter letter{seat_,          stamper_.stamp(from, message.header, epoch, hosts),
                from,           std::move(to),
                message.header, std::move(message.route)};
  open_gather(letter, {}, hosts);
  const auto delivered = [this, number = letter.stamp.number] { stamper_.delivered(number); };
  const Router::Parcel parcel{std::make_shared<const Content>(std::move(letter)),
                              std::move(message.body), router_.receipt(delivered)};
  const bool users = kind == Kind::request || kind == Kind::reply || kind == Kind::credit;
  users&& seat_.host != 0 && from != self_ ? router_.send_across(hosts, parcel)
                                           : router_.send(hosts, parcel);
}

void Exchange::open_gather(const Letter& letter, const std::optional<LinkId>& back,
                           const Ranges& hosts) {
  const auto* members = letter.to ? std::get_if<Members>(&*letter.to) : nullptr;
  const Header& header = letter.header;
  if (members == nullptr || header.call == kNoCall || header.kind == Kind::cancel) return;
  gathers_.open({letter.from, header.call}, back,
                hosts.without(neighbours().roster().dead()).count(),
                members->on(hosts.within(Ranges::only(seat_.host))).count());
}

void Exchange::pass_on(const std::optional<LinkId>& back, Answers answers,
                       std::vector<Receipt> receipts) {
  const HostIndex host = place(answers.key.caller);
  if (!back || host == seat_.host) return deliver(answers);
  router_.send_back(*back, host,
                    {std::make_shared<const Content>(std::move(answers)),
                     {},
                     std::make_shared<std::vector<Receipt>>(std::move(receipts))});
}

void Exchange::arrived(const LinkId& from, const Errand& errand, Router::Parcel parcel) {
  ++activity_;
  const Content& content = *parcel.content;
  const bool for_here = errand.scope.contains(seat_.host);
  const auto* answers = std::get_if<Answers>(&content);
  if (answers != nullptr && errand.retraces && gathers_.is_open(answers->key)) {
    return gathers_.add(*answers, std::move(parcel.receipt));
  }
  const auto* letter = std::get_if<Letter>(&content);
  if (letter != nullptr) {
    const Roster& roster = neighbours().roster();
    if (roster.has_ended(letter->origin)) return;
    open_gather(*letter, from, errand.scope);
  }
  router_.send(errand.scope, parcel);
  if (!for_here) return;
  if (answers != nullptr) return deliver(*answers);
  if (letter == nullptr) return accuse(std::get<Accusation>(content));
  sorter_.add(std::move(parcel), seat_.host,
              neighbours().roster().relays(seat_.host) ? 0 : seat_.born,
              [this](const Letter& next, const Buffer& body) { deliver(next, body); });
}

void Exchange::deliver(const Letter& letter, const Buffer& body) {
  const Message message{letter.header, letter.route, body};
  if (message.header.kind > Kind::last || message.header.status > Status::last) {
    throw Error(Code::protocol, "a message has an invalid header");
  }
  if (!letter.to) return deliver_news(letter.from, message);
  if (const auto* one = std::get_if<ProcId>(&*letter.to)) {
    if (message.header.kind == Kind::heard) return void(unheard_.extract({letter.from, *one}));
    return hand_over(letter.from, *one, message);
  }
  const auto& members = std::get<Members>(*letter.to);
  const Ranges here = members.on(Ranges::only(seat_.host));
  control::check_proc_count(Extent({"procs"}, {std::max<Index>(here.count(), 1)}));
  for (const auto [begin, end] : here.spans()) {
    for (std::uint32_t position = begin; position < end; ++position) {
      Message copy = message;
      copy.header.rank += position;
      hand_over(letter.from, members.at(position).proc, std::move(copy));
    }
  }
}

void Exchange::deliver(const Answers& answers) {
  const auto& [caller, call] = answers.key;
  for (const Run& run : answers.runs) {
    if (!locals_.contains(caller)) return;
    world_.hand_over(
        caller, {.header = {.kind = Kind::reply,
                            .status = run.status == Status::value ? run.status : Status::raised,
                            .flags = static_cast<std::uint16_t>(run.flags & kPrinted),
                            .rank = run.rank,
                            .call = call,
                            .mark = run.count},
                 .body = Buffer::copy_of(run.body)});
  }
}

void Exchange::hand_over(const ProcId& from, const ProcId& to, Message message) {
  if (to == self_) return desk_.serve(from, message);
  if (unheard_.contains({from, to})) return;
  Local& receiver = local(to);
  receiver.stopping |= message.header.kind == Kind::stop_proc;
  if (from == self_) return world_.hand_over(to, std::move(message));
  if (receiver.peers.insert(from).second) receiver.hosts.add(Ranges::only(place(from)));
  world_.hand_over(to, relayed(from, std::move(message)));
}

void Exchange::proc_dying(const ProcId& proc) {
  const Local* dying = find(locals_, proc);
  if (dying == nullptr || dying->stopping) return;
  post(proc, {}, dying->hosts, {.header = {.kind = Kind::dying}});
}

void Exchange::proc_lost(const ProcId& proc, const Failure& why) {
  Local& dead = locals_[proc];
  if (const auto owner = desk_.owner_of(proc.mesh); owner && place(*owner) != seat_.host) {
    dead.peers.insert(*owner);
    dead.hosts.add(Ranges::only(place(*owner)));
  }
  std::vector<ProcId> must_hear;
  for (const ProcId& peer : dead.peers) {
    if (!why.restarting || peer.mesh == kGatewayMesh) continue;
    must_hear.push_back(peer);
    unheard_.emplace(peer, proc);
  }
  dead.unheard_spares.clear();
  post(proc, {}, dead.hosts.without(Ranges::only(seat_.host)),
       {{.kind = Kind::lost}, encode(why), Buffer::copy_of(encode(must_hear))});
  locals_.erase(proc);
  if (!why.restarting) desk_.member_ended(proc);
  desk_.owners_ended([&](const ProcId& owner) { return owner == proc; });
}

// It goes to every proc here that uses the gateway, since a cast does not record whom it reached.
void Exchange::deliver_news(const ProcId& from, const Message& news) {
  if (news.header.kind == Kind::lost) {
    for (const ProcId& proc : decode<std::vector<ProcId>>(news.body.view())) {
      if (place(proc) == seat_.host) local(proc);
    }
    for (auto& [proc, user] : locals_) {
      user.peers.erase(from);
      user.hosts.add(Ranges::only(place(from)));  // which may be waiting for it to answer
    }
    unheard_.erase(unheard_.lower_bound({from, {}}),
                   unheard_.lower_bound({{from.host, from.mesh, from.rank + 1}, {}}));
    desk_.owners_ended([&](const ProcId& owner) { return owner == from; });
  }
  for (const auto& [proc, user] : locals_) {
    world_.hand_over(proc, relayed(from, {news.header, news.route, {}}));
  }
}

void Exchange::accuse(Accusation accusation) {
  if (seat_.host != 0) {
    return router_.send(Ranges::only(0), {std::make_shared<const Content>(std::move(accusation))});
  }
  if (accusation.doubt) {
    if (neighbours().roster().has_ended(accusation.seat)) return;
    return deliver_news(gateway_of(host_at(self_.host, accusation.seat.host)),
                        {.header = {.kind = Kind::doubt}, .route = encode(*accusation.doubt)});
  }
  const Roster& roster = neighbours().roster();
  auto verdict = roster.judge(accusation, desk_.kept());
  if (!verdict) return;
  // Any other host that cannot be attached shows in its mesh's `initialized`.
  if (verdict->failure.cause == Cause::died ||
      (roster.is_spare(accusation.seat.host) && verdict->failure.cause != Cause::stopped)) {
    const std::string spare =
        verdict->spare == 0 || verdict->vacates()
            ? ""
            : text(". The spare at ", roster.address(verdict->spare), " takes its place");
    world_.tell_agent(control::Warn{verdict->failure.report + spare});
  }
  neighbours().record(std::move(*verdict));
}

void Exchange::ruled(const Verdict& verdict, std::uint32_t epoch) {
  if (epoch < seat_.born) return;  // before its time. `local` tells of what still matters
  const auto has_ended = [&](const ProcId& proc) { return verdict.hosts.contains(place(proc)); };
  sorter_.forget(verdict.hosts);
  desk_.owners_ended(has_ended);
  std::erase_if(unheard_, [&](const auto& entry) { return has_ended(entry.first); });
  for (auto& [proc, user] : locals_) {
    std::erase_if(user.peers, has_ended);
    if (verdict.spare != 0) user.unheard_spares.push_back(epoch);
    tell_of(proc, verdict);
  }
}

void Exchange::tell_of(const ProcId& proc, const Verdict& verdict) {
  world_.hand_over(
      proc,
      {.header = {.kind = Kind::hosts_lost},
       .route = encode(HostLoss{self_.host, verdict.hosts, verdict.failure, verdict.vacates()})});
}

void Exchange::end(const Failure& why) {
  if (seat_.host == 0 && !neighbours().has_left())
    neighbours().record(Verdict{{1, kHostsMax}, why});
  neighbours().leave(why);
}

void Exchange::tick() {
  gathers_.tick(world_.now());
  neighbours().tick();
}

}  // namespace monarch::cluster
