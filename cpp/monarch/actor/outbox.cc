#include "monarch/actor/outbox.h"

#include <algorithm>

#include "monarch/telemetry/history.h"
#include "monarch/wire/codec.h"

namespace monarch::actor {

Outbox::Outbox(NodeContext& context)
    : context_(context),
      send_queues_(context, [this](const SendQueues::View& view, std::uint64_t mark) {
        survey(view, {.header = {.kind = Kind::marker}},
               [this, view, mark] { send_queues_.credit(view, mark); });
      }) {}

bool Outbox::Pending::awaits(Index position) const {
  return position >= recipients.begin && position < recipients.end && !answered.contains(position);
}

bool Outbox::is_cast(const Recipients& recipients) const {
  return recipients.count() > 1 && context_.needs_cast(*recipients.members);
}

Recipients Outbox::pick(std::shared_ptr<const Members> members) {
  const Index count = members->count();
  // Scrambled, so that turns do not fall into step with a caller that alternates between meshes.
  const auto start = static_cast<Index>((++picks_ * 0x9E3779B97F4A7C15ULL >> 32U) * count >> 32U);
  Index best = start;
  std::int64_t fewest = INT64_MAX;
  for (Index i = 0; i < std::min(count, kChoicesMax) && fewest > 0; ++i) {
    const Index position = (start + i) % count;
    const std::int64_t calls = send_queues_.calls(members->at(position));
    if (calls < fewest) std::tie(best, fewest) = std::pair(position, calls);
  }
  return {std::move(members), best, best + 1};
}

void Outbox::check_size(std::size_t bytes) const {
  if (bytes <= context_.limits.message_bytes_max) return;
  throw Error(Code::invalid_argument, "a message of ", bytes, " bytes is over the limit of ",
              context_.limits.message_bytes_max, ": send less at a time, or raise ",
              "codec_max_frame_length");
}

bool Outbox::has_room(const Recipients& recipients, const Message& message) {
  check_size(message.body.size());
  check_name(message.route);
  if (send_queues_.queued_bytes() + SendQueues::cost(message) <= context_.limits.send_queue_bytes)
    return true;
  if (is_cast(recipients)) return !send_queues_.has_backlog(recipients.members);
  for (Index i = recipients.begin; i < recipients.end; ++i) {
    if (send_queues_.has_backlog(recipients.members->at(i))) return false;
  }
  return true;
}

std::uint64_t Outbox::progress(const Recipients& recipients) {
  if (is_cast(recipients)) return send_queues_.progress(recipients.members);
  std::uint64_t sum = 0;
  for (Index i = recipients.begin; i < recipients.end; ++i) {
    sum += send_queues_.progress(recipients.members->at(i));
  }
  return sum;
}

const Failure* Outbox::why_gone(const Address& address) const {
  return send_queues_.is_open(address) ? nullptr : tombstones_.why(address);
}

const Failure* Outbox::why_gone(const Members& members) const {
  if (members.count() == 1) return why_gone(members.at(0));
  const auto runs = tombstones_.closed_or_lost(members);
  return runs.empty() ? nullptr : runs.front().second;
}

std::shared_ptr<Call> Outbox::call(const Recipients& recipients, const Message& message) {
  auto call = std::make_shared<Call>();
  call->id = context_.ids.next<CallId>();
  if (const Failure* why = why_gone(*recipients.members)) {
    call->failure = std::make_unique<Failure>(*why);
    call->done = true;
    return call;
  }
  const bool cast = is_cast(recipients);
  casts_ += cast ? 1 : 0;
  calls_.emplace_hint(calls_.end(), call->id,
                      Pending{.call = call,
                              .recipients = recipients,
                              .remaining = recipients.count(),
                              .is_request = message.header.kind == Kind::request,
                              .is_cast = cast,
                              .sender = message.header.sender,
                              .method = std::string(method_of(message)),
                              .since = context_.environment.now()});
  send(recipients, message, call->id);
  return call;
}

std::shared_ptr<Call> Outbox::survey(const SendQueues::View& members, Message message,
                                     std::function<void()> then) {
  auto call = std::make_shared<Call>(
      Call{.id = CallId{context_.ids.next<std::uint64_t>() | kUnawaitedCall}});
  ++casts_;
  const auto entry = calls_.emplace_hint(calls_.end(), call->id,
                                         Pending{.call = call,
                                                 .recipients = Recipients::all(members),
                                                 .remaining = members->count(),
                                                 .is_request = false,
                                                 .is_cast = true,
                                                 .then = then ? std::move(then) : [] {}});
  Ranges absent;
  for (const auto& [span, why] : tombstones_.closed_or_lost(*members))
    absent.add(span.begin, span.end);
  count_answers(entry, absent);
  if (call->done) {
    context_.environment.tick_by(context_.environment.now());
    return call;
  }
  message.header.inbox = members->inbox;
  message.header.call = call->id;
  context_.transmit(*members, message);
  return call;
}

void Outbox::post(const Recipients& recipients, const Message& message) {
  send(recipients, message, kNoCall);
}

void Outbox::send(const Recipients& recipients, const Message& message, CallId call) {
  const Members& members = *recipients.members;
  const auto addressed = [&] {
    Message copy = message;
    copy.header.inbox = members.inbox;
    copy.header.call = call;
    if (recipients.count() > 1) copy.header.flags |= kSharedBody;
    return copy;
  };
  if (is_cast(recipients)) {
    // A closed inbox in a living proc gives the message back itself.
    const auto lost = tombstones_.lost_procs(members);
    if (!lost.empty()) give_back(message, members.at(lost[0].first.begin), *lost[0].second);
    return send_queues_.send(recipients.members, addressed());
  }
  SendQueues::Charge charge;
  for (Index i = recipients.begin; i < recipients.end; ++i) {
    const Address to = members.at(i);
    if (const Failure* why = call == kNoCall ? why_gone(to) : nullptr) {
      give_back(message, to, *why);
      continue;
    }
    Message copy = addressed();
    copy.header.rank += static_cast<std::uint32_t>(i);
    send_queues_.send(to, std::move(copy), charge);
  }
}

void Outbox::give_back(const Message& message, const Address& to, const Failure& why) {
  if ((message.header.flags & kReturnable) == 0) return;
  context_.transmit(context_.self,
                    {.header = {.kind = Kind::returned, .inbox = message.header.sender},
                     .route = encode(Returned{to, why.report})});
}

void Outbox::reply(InboxId sender, const Port& port, Status status, Buffer body,
                   std::uint16_t flags) {
  check_size(body.size());
  if (tombstones_.why(port.proc) != nullptr) return;
  context_.transmit(port.proc, {.header = {.kind = Kind::reply,
                                           .status = status,
                                           .flags = flags,
                                           .rank = port.rank,
                                           .call = port.call,
                                           .sender = sender},
                                .body = std::move(body)});
}

bool Outbox::cancel(CallId id) {
  const auto entry = calls_.find(id);
  if (entry == calls_.end() || entry->second.then) return false;
  const Pending& pending = entry->second;
  const Recipients& recipients = pending.recipients;
  const Message notice{
      .header = {.kind = Kind::cancel, .inbox = recipients.members->inbox, .call = id}};
  if (pending.is_cast) {
    if (!send_queues_.withdraw(recipients.members, id))
      context_.transmit(*recipients.members, notice);
  } else {
    for (Index i = recipients.begin; i < recipients.end; ++i) {
      const Address to = recipients.members->at(i);
      if (pending.awaits(i) && !send_queues_.withdraw(to, id)) context_.transmit(to.proc, notice);
    }
  }
  pending.call->cancelled = true;
  end(entry, nullptr);
  send_queues_.advance();
  return true;
}

std::pair<std::shared_ptr<const Members>, Ranges> Outbox::unanswered(CallId id) const {
  const Pending* pending = find(calls_, id);
  if (pending == nullptr) return {};
  const Recipients& recipients = pending->recipients;
  return {recipients.members, Ranges(recipients.begin, recipients.end).without(pending->answered)};
}

void Outbox::receive(const ProcId& from, const Message& message) {
  const Address sender{from, message.header.inbox};
  if (message.header.kind == Kind::reply) {
    take_reply(message);
  } else if (message.header.kind == Kind::credit) {
    send_queues_.credit(sender, message.header.mark);
  } else {
    const auto why = decode<Failure>(message.route);
    if (casts_ != 0 || send_queues_.calls(sender) != 0) fail_calls(from, sender.inbox, why);
    send_queues_.close(sender);
    tombstones_.close(sender, why);
    due_.emplace_back([this] { send_queues_.advance(); });
  }
  advance();
}

// Whoever holds the port may reply, late or twice. Only the first reply for each rank counts.
void Outbox::take_reply(const Message& message) {
  const Header& header = message.header;
  const auto entry = calls_.find(header.call);
  if (entry == calls_.end()) return;
  Pending& pending = entry->second;
  Call& call = *pending.call;
  const Recipients& recipients = pending.recipients;
  const std::uint64_t count = std::clamp<std::uint64_t>(header.mark, 1, recipients.count());
  const Ranges fresh = Ranges(std::max<Index>(header.rank, recipients.begin),
                              std::min<std::uint64_t>(header.rank + count, recipients.end))
                           .without(pending.answered);
  if (fresh.empty()) return;
  if (header.status == Status::refused && !pending.then) {
    const auto why = decode<Failure>(message.route);
    due_.emplace_back([this] { send_queues_.advance(); });
    return end(entry, &why);
  }
  for (const auto [begin, end] : fresh.spans()) {
    call.replies.push_back(
        {begin, header.status, count == 1 ? message.body : Buffer::copy_of(message.body.view()),
         (header.flags & kPrinted) != 0, end - begin, static_cast<std::uint32_t>(call.replied())});
    for (Index i = begin; i < end && !pending.is_cast; ++i) {
      send_queues_.call_ended(recipients.members->at(i), header.call, pending.is_request);
    }
  }
  count_answers(entry, fresh);
}

void Outbox::count_answers(Calls::iterator entry, const Ranges& positions) {
  Pending& pending = entry->second;
  pending.remaining -= positions.count();
  if (pending.remaining != 0) {
    pending.answered.add(positions);
    return context_.environment.notify(signal_of(entry->first));
  }
  if (pending.is_cast && pending.is_request) {
    send_queues_.cast_answered(pending.recipients.members, entry->first);
  }
  end(entry, nullptr);
}

void Outbox::fail_calls(const ProcId& proc, std::optional<InboxId> inbox, const Failure& why) {
  for (auto next = calls_.begin(); next != calls_.end();) {
    const auto entry = next++;
    const Members& members = *entry->second.recipients.members;
    if (inbox && members.inbox != inbox) continue;
    const auto position = members.position(proc);
    if (!position || !entry->second.awaits(*position)) continue;
    if (entry->second.then) {
      count_answers(entry, Ranges::only(*position));
    } else {
      end(entry, &why);
    }
  }
}

void Outbox::end(Calls::iterator entry, const Failure* why) {
  Pending& pending = entry->second;
  const Recipients& recipients = pending.recipients;
  if (pending.is_cast) {
    --casts_;
    // If it went later, it could reach a replacement after its caller has tried again.
    if (why != nullptr) send_queues_.withdraw(recipients.members, entry->first);
  } else if (pending.remaining != 0) {
    for (Index i = recipients.begin; i < recipients.end; ++i) {
      if (pending.awaits(i))
        send_queues_.call_ended(recipients.members->at(i), entry->first, false);
    }
  }
  if (pending.then) {
    due_.push_back(std::move(pending.then));
  } else if (why != nullptr) {
    pending.call->failure = std::make_unique<Failure>(*why);
  }
  pending.call->done = true;
  context_.environment.notify(signal_of(entry->first));
  if (pending.is_request && telemetry::keeps_history()) record(pending, why != nullptr);
  calls_.erase(entry);
}

void Outbox::record(const Pending& ended, bool failed) const {
  const auto raised = [](const Reply& reply) { return reply.status != Status::value; };
  telemetry::record(
      telemetry::Event{.began = ended.since,
                       .took = context_.environment.now() - ended.since,
                       .call = ended.call->id,
                       .actor = ended.sender,
                       .other = static_cast<std::uint64_t>(ended.recipients.members->inbox),
                       .activity = telemetry::Activity::call,
                       .failed = failed || std::ranges::any_of(ended.call->replies, raised)}
          .named(ended.method));
}

std::vector<telemetry::Json> Outbox::report() const {
  constexpr std::size_t kListedMax = 64;
  std::vector<telemetry::Json> waits;
  for (const auto& [id, pending] : calls_) {
    if (!pending.is_request || !pending.call->awaited) continue;
    const auto [members, positions] = unanswered(id);
    Ranges ranks;
    for (const auto [begin, end] : positions.spans()) {
      for (Index i = begin; i < end; ++i) ranks.add(Ranges::only(members->at(i).proc.rank));
    }
    waits.push_back(telemetry::Json()
                        .set("call", id)
                        .set("sender", pending.sender)
                        .set("mesh", members->mesh)
                        .set("actor", members->inbox)
                        .set("method", pending.method)
                        .set("ranks", ranks)
                        .set("age", context_.environment.now() - pending.since));
    if (waits.size() == kListedMax) break;
  }
  return waits;
}

void Outbox::advance() {
  while (!due_.empty()) {
    for (const auto& action : std::exchange(due_, {})) action();
  }
}

void Outbox::proc_lost(const ProcId& proc, const Failure& why) {
  fail_calls(proc, {}, why);
  const std::uint64_t unconfirmed = send_queues_.close_all(proc);
  due_.emplace_back([this] { send_queues_.advance(); });
  if (!why.restarting) return tombstones_.lose(proc, why);
  if (unconfirmed != 0) {
    context_.environment.warn(text("up to ", unconfirmed, " broadcasts to rank ", proc.rank,
                                   " were dropped when its proc ended, and are not sent again"));
  }
  // Actors that failed because another rank died are rebuilt with the rest.
  if (why.cause == Cause::stopped) tombstones_.revive(proc);
}

void Outbox::list_peers(const HostLoss& loss, std::set<ProcId>& found) const {
  send_queues_.list_peers(loss, found);
  for (const auto& [id, pending] : calls_) {
    if (pending.is_cast) loss.list(*pending.recipients.members, found);
  }
}

void Outbox::fail_all(const Failure& why) {
  while (!calls_.empty()) end(calls_.begin(), &why);
  advance();
}

}  // namespace monarch::actor
