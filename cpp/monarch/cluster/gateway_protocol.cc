#include "monarch/cluster/gateway_protocol.h"

#include "monarch/base/recent.h"
#include "monarch/wire/codec.h"

namespace monarch::cluster {

GatewayProtocol::GatewayProtocol(GatewayEnvironment& environment, HostId job, HostIncarnation self,
                                 Duration liveness_timeout)
    : environment_(environment),
      incarnation_(self),
      self_(gateway_of(host_at(job, self.host))),
      router_(environment, *this, job, self, liveness_timeout),
      agent_proxy_(
          environment, neighbours(), self_.host,
          [this](const ProcId& to, Message message) { send(self_, to, std::move(message)); }),
      aggregator_(environment, std::bind_front(&GatewayProtocol::pass_on, this)) {}

// Procs of other controllers are reached from this controller's host.
HostIndex GatewayProtocol::place(const ProcId& proc) const {
  return of_one_job(proc.host, self_.host) ? index_of(proc.host) : 0;
}

GatewayProtocol::Local& GatewayProtocol::local(const ProcId& proc) {
  const auto [entry, is_new] = locals_.try_emplace(proc);
  if (!is_new) return entry->second;
  for (const Entry& past : neighbours().membership().log()) {
    const auto* death = std::get_if<HostsDead>(&past);
    if (death != nullptr && death->spare == 0) tell_of(proc, *death);
  }
  return entry->second;
}

void GatewayProtocol::receive(const ProcId& from, Message message) {
  ++activity_;
  Local& sender = local(from);
  if ((message.header.flags & kViaGateway) == 0) {
    if (message.header.kind != Kind::heard) return agent_proxy_.serve(from, message);
    if (!sender.unheard_spares.empty()) sender.unheard_spares.pop_front();
    return;
  }
  FarEnd to = take_far_end(message);
  if (const auto* one = std::get_if<ProcId>(&to)) {
    if (sender.peers.insert(*one).second) sender.hosts.add(Ranges::only(place(*one)));
    return send(from, *one, std::move(message));
  }
  const Ranges hosts =
      std::get<Members>(to).host_indices().without(Ranges::only(incarnation_.host));
  sender.hosts.add(hosts);
  post(from, std::move(to), hosts, std::move(message));
}

void GatewayProtocol::send(const ProcId& from, const ProcId& to, Message message) {
  if (place(to) == incarnation_.host) return hand_over(from, to, std::move(message));
  if (message.header.kind == Kind::reply && aggregate(from, to, message)) return;
  post(from, to, Ranges::only(place(to)), std::move(message));
}

bool GatewayProtocol::aggregate(const ProcId& from, const ProcId& to, const Message& reply) {
  const Header& header = reply.header;
  const CallKey key{to, header.call};
  if (!aggregator_.is_open(key)) return false;
  if (header.status == Status::refused || reply.body.size() > ReplyAggregator::kReplyBytesMax) {
    aggregator_.add_reply(key, {}, {});
    return false;
  }
  const Receipt receipt = std::make_shared<char>();
  if (Local* sender = find(locals_, from)) {
    auto& aggregated = sender->aggregated;
    while (!aggregated.empty() && aggregated.front().under_way.expired()) aggregated.pop_front();
    aggregated.push_back({to, reply, receipt});
  }
  aggregator_.add_reply(
      key, Run{header.rank, 1, header.status, header.flags, std::string(reply.body.view())},
      receipt);
  return true;
}

void GatewayProtocol::post(const ProcId& from, std::optional<FarEnd> to, const Ranges& hosts,
                           Message message) {
  if (hosts.empty()) return;
  const Kind kind = message.header.kind;
  std::uint32_t epoch = neighbours().membership().size();
  if (Local* sender = find(locals_, from)) {
    if (!sender->unheard_spares.empty()) epoch = sender->unheard_spares.front();
    // Aggregated replies have no place in the order, so copies that have one go ahead of such news.
    for (; Sequencer::waits_for_all(kind) && !sender->aggregated.empty();
         sender->aggregated.pop_front()) {
      const auto& [caller, reply, under_way] = sender->aggregated.front();
      if (!under_way.expired()) post(from, caller, Ranges::only(place(caller)), reply);
    }
  }
  Envelope envelope{incarnation_,   sequencer_.stamp(from, message.header, epoch, hosts),
                    from,           std::move(to),
                    message.header, std::move(message.route)};
  open_aggregation(envelope, {}, hosts);
  const auto delivered = [this, number = envelope.stamp.number] { sequencer_.delivered(number); };
  const Router::RoutedContent routed{std::make_shared<const Content>(std::move(envelope)),
                                     std::move(message.body), router_.receipt(delivered)};
  const bool users = kind == Kind::request || kind == Kind::reply || kind == Kind::credit;
  if (users && incarnation_.host != 0 && from != self_) {
    router_.send_across(hosts, routed);
  } else {
    router_.send(hosts, routed);
  }
}

void GatewayProtocol::open_aggregation(const Envelope& envelope, const std::optional<LinkId>& back,
                                       const Ranges& hosts) {
  const auto* members = envelope.to ? std::get_if<Members>(&*envelope.to) : nullptr;
  const Header& header = envelope.header;
  if (members == nullptr || header.call == kNoCall || header.kind == Kind::cancel) return;
  aggregator_.open({envelope.from, header.call}, back,
                   hosts.without(neighbours().membership().dead()).count(),
                   members->on(hosts.within(Ranges::only(incarnation_.host))).count());
}

void GatewayProtocol::pass_on(const std::optional<LinkId>& back, ReplyBatch replies,
                              std::vector<Receipt> receipts) {
  const HostIndex host = place(replies.key.caller);
  if (!back || host == incarnation_.host) return deliver(replies);
  router_.send_back(*back, host,
                    {std::make_shared<const Content>(std::move(replies)),
                     {},
                     std::make_shared<std::vector<Receipt>>(std::move(receipts))});
}

void GatewayProtocol::arrived(const LinkId& from, const ForwardRequest& forward_request,
                              Router::RoutedContent routed) {
  ++activity_;
  const Content& content = *routed.content;
  const bool for_here = forward_request.scope.contains(incarnation_.host);
  const auto* replies = std::get_if<ReplyBatch>(&content);
  if (replies != nullptr && forward_request.retraces && aggregator_.is_open(replies->key)) {
    return aggregator_.add(*replies, std::move(routed.receipt));
  }
  const auto* envelope = std::get_if<Envelope>(&content);
  if (envelope != nullptr) {
    const MembershipLog& membership = neighbours().membership();
    if (membership.has_ended(envelope->origin)) return;
    open_aggregation(*envelope, from, forward_request.scope);
  }
  router_.send(forward_request.scope, routed);
  if (!for_here) return;
  if (replies != nullptr) return deliver(*replies);
  if (envelope == nullptr) return report_failure(std::get<FailureReport>(content));
  reorder_buffer_.add(
      std::move(routed), incarnation_.host,
      neighbours().membership().is_forwarder(incarnation_.host) ? 0 : incarnation_.generation,
      [this](const Envelope& next, const Buffer& body) { deliver(next, body); });
}

void GatewayProtocol::deliver(const Envelope& envelope, const Buffer& body) {
  const Message message{envelope.header, envelope.route, body};
  if (message.header.kind > Kind::last || message.header.status > Status::last) {
    throw Error(Code::protocol, "a message has an invalid header");
  }
  if (!envelope.to) return deliver_news(envelope.from, message);
  if (const auto* one = std::get_if<ProcId>(&*envelope.to)) {
    if (message.header.kind == Kind::heard) return void(unheard_.extract({envelope.from, *one}));
    return hand_over(envelope.from, *one, message);
  }
  const auto& members = std::get<Members>(*envelope.to);
  const Ranges here = members.on(Ranges::only(incarnation_.host));
  control::check_proc_count(Extent({"procs"}, {std::max<Index>(here.count(), 1)}));
  for (const auto [begin, end] : here.spans()) {
    for (std::uint32_t position = begin; position < end; ++position) {
      Message copy = message;
      copy.header.rank += position;
      hand_over(envelope.from, members.at(position).proc, std::move(copy));
    }
  }
}

void GatewayProtocol::deliver(const ReplyBatch& replies) {
  const auto& [caller, call] = replies.key;
  for (const Run& run : replies.runs) {
    if (!locals_.contains(caller)) return;
    environment_.hand_over(
        caller, {.header = {.kind = Kind::reply,
                            .status = run.status == Status::value ? run.status : Status::raised,
                            .flags = static_cast<std::uint16_t>(run.flags & kPrinted),
                            .rank = run.rank,
                            .call = call,
                            .mark = run.count},
                 .body = Buffer::copy_of(run.body)});
  }
}

void GatewayProtocol::hand_over(const ProcId& from, const ProcId& to, Message message) {
  if (to == self_) return agent_proxy_.serve(from, message);
  if (unheard_.contains({from, to})) return;
  Local& receiver = local(to);
  receiver.stopping |= message.header.kind == Kind::stop_proc;
  if (from == self_) return environment_.hand_over(to, std::move(message));
  if (receiver.peers.insert(from).second) receiver.hosts.add(Ranges::only(place(from)));
  environment_.hand_over(to, via_gateway(from, std::move(message)));
}

void GatewayProtocol::proc_dying(const ProcId& proc) {
  const Local* dying = find(locals_, proc);
  if (dying == nullptr || dying->stopping) return;
  post(proc, {}, dying->hosts, {.header = {.kind = Kind::dying}});
}

void GatewayProtocol::proc_lost(const ProcId& proc, const Failure& why) {
  Local& dead = locals_[proc];
  if (const auto owner = agent_proxy_.owner_of(proc.mesh);
      owner && place(*owner) != incarnation_.host) {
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
  post(proc, {}, dead.hosts.without(Ranges::only(incarnation_.host)),
       {{.kind = Kind::lost}, encode(why), Buffer::copy_of(encode(must_hear))});
  locals_.erase(proc);
  if (!why.restarting) agent_proxy_.member_ended(proc);
  agent_proxy_.owners_ended([&](const ProcId& owner) { return owner == proc; });
}

// It goes to every proc here that uses the gateway, since a cast does not record whom it reached.
void GatewayProtocol::deliver_news(const ProcId& from, const Message& news) {
  if (news.header.kind == Kind::lost) {
    for (const ProcId& proc : decode<std::vector<ProcId>>(news.body.view())) {
      if (place(proc) == incarnation_.host) local(proc);
    }
    for (auto& [proc, user] : locals_) {
      user.peers.erase(from);
      user.hosts.add(Ranges::only(place(from)));  // which may be waiting for it to answer
    }
    unheard_.erase(unheard_.lower_bound({from, {}}),
                   unheard_.lower_bound({{from.host, from.mesh, from.rank + 1}, {}}));
    agent_proxy_.owners_ended([&](const ProcId& owner) { return owner == from; });
  }
  for (const auto& [proc, user] : locals_) {
    environment_.hand_over(proc, via_gateway(from, {news.header, news.route, {}}));
  }
}

void GatewayProtocol::report_failure(FailureReport failure_report) {
  if (incarnation_.host != 0) {
    return router_.send(Ranges::only(0),
                        {std::make_shared<const Content>(std::move(failure_report))});
  }
  if (failure_report.doubt) {
    if (neighbours().membership().has_ended(failure_report.incarnation)) return;
    return deliver_news(gateway_of(host_at(self_.host, failure_report.incarnation.host)),
                        {.header = {.kind = Kind::doubt}, .route = encode(*failure_report.doubt)});
  }
  const MembershipLog& membership = neighbours().membership();
  auto death = membership.decide(failure_report, agent_proxy_.kept());
  if (!death) return;
  // Any other host that cannot be attached shows in its mesh's `initialized`.
  if (death->failure.cause == Cause::died ||
      (membership.is_spare(failure_report.incarnation.host) &&
       death->failure.cause != Cause::stopped)) {
    const std::string spare =
        death->spare == 0 || death->vacates()
            ? ""
            : text(". The spare at ", membership.address(death->spare), " takes its place");
    environment_.tell_agent(control::Warn{death->failure.report + spare});
  }
  neighbours().record(std::move(*death));
}

void GatewayProtocol::hosts_died(const HostsDead& death, std::uint32_t epoch) {
  if (epoch < incarnation_.generation)
    return;  // from before this incarnation; `local` reports what still matters
  const auto has_ended = [&](const ProcId& proc) { return death.hosts.contains(place(proc)); };
  reorder_buffer_.forget(death.hosts);
  agent_proxy_.owners_ended(has_ended);
  std::erase_if(unheard_, [&](const auto& entry) { return has_ended(entry.first); });
  for (auto& [proc, user] : locals_) {
    std::erase_if(user.peers, has_ended);
    if (death.spare != 0) user.unheard_spares.push_back(epoch);
    tell_of(proc, death);
  }
}

void GatewayProtocol::tell_of(const ProcId& proc, const HostsDead& death) {
  environment_.hand_over(
      proc, {.header = {.kind = Kind::hosts_lost},
             .route = encode(HostLoss{self_.host, death.hosts, death.failure, death.vacates()})});
}

void GatewayProtocol::end(const Failure& why) {
  if (incarnation_.host == 0 && !neighbours().has_left())
    neighbours().record(HostsDead{{1, kHostsMax}, why});
  neighbours().leave(why);
}

void GatewayProtocol::tick() {
  aggregator_.tick(environment_.now());
  neighbours().tick();
}

}  // namespace monarch::cluster
