#include "monarch/actor/outbox.h"

#include "monarch/wire/codec.h"

namespace monarch {

bool Outbox::Pending::awaits(Index position) const {
  return position >= audience.begin && position < audience.end &&
         (answered.empty() || !answered[position - audience.begin]);
}

Audience Outbox::pick(std::shared_ptr<const Members> members) {
  const Index count = members->count();
  // Scrambled, so that turns do not fall into step with a caller that alternates between meshes.
  const auto start = static_cast<Index>((++picks_ * 0x9E3779B97F4A7C15ULL >> 32U) * count >> 32U);
  Index best = start;
  std::int64_t fewest = INT64_MAX;
  for (Index i = 0; i < std::min(count, kChoicesMax) && fewest > 0; ++i) {
    const Index position = (start + i) % count;
    const std::int64_t calls = lanes_.calls(members->at(position));
    if (calls < fewest) std::tie(best, fewest) = std::pair(position, calls);
  }
  return {std::move(members), best, best + 1};
}

void Outbox::check_size(std::size_t bytes) const {
  if (bytes <= around_.limits.message_bytes_max) return;
  throw Error(Code::invalid_argument, "a message of ", bytes, " bytes is over the limit of ",
              around_.limits.message_bytes_max, ": send less at a time, or raise ",
              "codec_max_frame_length");
}

bool Outbox::has_room(const Audience& audience, const Message& message) const {
  check_size(message.body.size());
  check_name(message.route);
  if (lanes_.queued_bytes() + Lanes::cost(message) <= around_.limits.send_queue_bytes) return true;
  for (Index i = audience.begin; i < audience.end; ++i) {
    if (lanes_.has_queue(audience.members->at(i))) return false;
  }
  return true;
}

std::uint64_t Outbox::progress(const Audience& audience) const {
  std::uint64_t sum = 0;
  for (Index i = audience.begin; i < audience.end; ++i) {
    sum += lanes_.progress(audience.members->at(i));
  }
  return sum;
}

const Failure* Outbox::why_gone(const Address& address) const {
  if (lanes_.is_open(address)) return nullptr;
  const Failure* closed = closed_inboxes_.find(address);
  return closed != nullptr ? closed : lost_procs_.find(address.proc);
}

std::shared_ptr<Call> Outbox::call(const Audience& audience, const Message& message) {
  auto call = std::make_shared<Call>();
  call->id = around_.ids.next<CallId>();
  for (Index i = 0; i < audience.members->count(); ++i) {
    if (const Failure* why = why_gone(audience.members->at(i))) {
      call->failure = std::make_unique<Failure>(*why);
      call->done = true;
      return call;
    }
  }
  const Index count = audience.count();
  calls_.emplace_hint(calls_.end(), call->id,
                      Pending{call, audience, std::vector<bool>(count == 1 ? 0 : count),
                              message.header.kind == Kind::request});
  send(audience, message, call->id);
  return call;
}

void Outbox::post(const Audience& audience, const Message& message) {
  send(audience, message, kNoCall);
}

void Outbox::send(const Audience& audience, const Message& message, CallId call) {
  Lanes::Charge charge;
  for (Index i = audience.begin; i < audience.end; ++i) {
    const Address to = audience.members->at(i);
    if (const Failure* why = call == kNoCall ? why_gone(to) : nullptr) {
      if ((message.header.flags & kReturnable) == 0) continue;
      around_.environment.transmit(
          around_.self, {.header = {.kind = Kind::returned, .inbox = message.header.sender},
                         .route = encode(Returned{to, why->report})});
      continue;
    }
    Message copy = message;
    copy.header.inbox = to.inbox;
    copy.header.call = call;
    copy.header.rank += static_cast<std::uint32_t>(i);
    if (audience.count() > 1) copy.header.flags |= kSharedBody;
    lanes_.send(to, std::move(copy), charge);
  }
}

void Outbox::reply(const Port& port, Status status, Buffer body, std::uint16_t flags) {
  check_size(body.size());
  if (lost_procs_.find(port.proc) != nullptr) return;
  around_.environment.transmit(port.proc, {.header = {.kind = Kind::reply,
                                                      .status = status,
                                                      .flags = flags,
                                                      .rank = port.rank,
                                                      .call = port.call},
                                           .body = std::move(body)});
}

bool Outbox::cancel(CallId id) {
  const auto entry = calls_.find(id);
  if (entry == calls_.end()) return false;
  const Pending& pending = entry->second;
  for (Index i = pending.audience.begin; i < pending.audience.end; ++i) {
    const Address to = pending.audience.members->at(i);
    if (!pending.awaits(i) || lanes_.withdraw(to, id)) continue;
    around_.environment.transmit(to.proc,
                                 {.header = {.kind = Kind::cancel, .inbox = to.inbox, .call = id}});
  }
  pending.call->cancelled = true;
  end(entry, nullptr);
  return true;
}

std::pair<std::shared_ptr<const Members>, Indices> Outbox::unanswered(CallId id) const {
  const Pending* pending = find(calls_, id);
  if (pending == nullptr) return {};
  Indices positions;
  for (Index i = pending->audience.begin; i < pending->audience.end; ++i) {
    if (pending->awaits(i)) positions.push_back(i);
  }
  return {pending->audience.members, std::move(positions)};
}

void Outbox::receive(const ProcId& from, Message message) {
  const Address sender{from, message.header.inbox};
  if (message.header.kind == Kind::reply) {
    take_reply(std::move(message));
  } else if (message.header.kind == Kind::credit) {
    lanes_.credit(sender, message.header.mark);
  } else {
    const auto why = decode<Failure>(message.route);
    if (lanes_.calls(sender) != 0) fail_calls(from, sender.inbox, why);
    lanes_.close(sender);
    closed_inboxes_.remember(sender, why);
  }
}

// Whoever holds the port may reply, late or twice. Only the first reply for each rank counts.
void Outbox::take_reply(Message message) {
  const Header& header = message.header;
  const auto entry = calls_.find(header.call);
  if (entry == calls_.end() || !entry->second.awaits(header.rank)) return;
  if (header.status == Status::refused) {
    const auto why = decode<Failure>(message.route);
    end(entry, &why);
    return;
  }
  Pending& pending = entry->second;
  pending.call->replies.push_back(
      {header.rank, header.status, std::move(message.body), (header.flags & kPrinted) != 0});
  if (!pending.answered.empty()) pending.answered[header.rank - pending.audience.begin] = true;
  lanes_.call_ended(pending.audience.members->at(header.rank), header.call, pending.is_request);
  if (std::ssize(pending.call->replies) == pending.audience.count()) {
    pending.audience.end = pending.audience.begin;
    end(entry, nullptr);
  } else {
    around_.environment.notify(signal_of(header.call));
  }
}

void Outbox::fail_calls(const ProcId& proc, std::optional<InboxId> inbox, const Failure& why) {
  for (auto next = calls_.begin(); next != calls_.end();) {
    const auto entry = next++;
    const Members& members = *entry->second.audience.members;
    if (inbox && members.inbox != inbox) continue;
    const auto position = members.position(proc);
    if (position && entry->second.awaits(*position)) end(entry, &why);
  }
}

void Outbox::end(Calls::iterator entry, const Failure* why) {
  const Pending& pending = entry->second;
  for (Index i = pending.audience.begin; i < pending.audience.end; ++i) {
    if (pending.awaits(i)) lanes_.call_ended(pending.audience.members->at(i), entry->first, false);
  }
  if (why != nullptr) pending.call->failure = std::make_unique<Failure>(*why);
  pending.call->done = true;
  around_.environment.notify(signal_of(entry->first));
  calls_.erase(entry);
}

void Outbox::proc_lost(const ProcId& proc, const Failure& why) {
  fail_calls(proc, {}, why);
  const std::uint64_t unconfirmed = lanes_.close_all(proc);
  if (!why.restarting) {
    lost_procs_.remember(proc, why);
    return;
  }
  if (unconfirmed != 0) {
    around_.environment.warn(text("up to ", unconfirmed, " broadcasts to rank ", proc.rank,
                                  " were dropped when its proc ended, and are not sent again"));
  }
  // Actors that failed because another rank died are rebuilt with the rest.
  if (why.cause != Cause::stopped) return;
  closed_inboxes_.forget_if([&](const Address& address, const Failure& closed) {
    return address.proc == proc && closed.cause != Cause::stopped;
  });
}

void Outbox::fail_all(const Failure& why) {
  while (!calls_.empty()) end(calls_.begin(), &why);
}

}  // namespace monarch
