#include "monarch/actor/inboxes.h"

#include <algorithm>
#include <cmath>

#include "monarch/wire/codec.h"

namespace monarch::actor {
namespace {

Message reply_to(const Header& request) {
  return {.header = {.kind = Kind::reply, .rank = request.rank, .call = request.call}};
}

}  // namespace

void Inboxes::open(InboxId id) {
  unopened_.erase(id);
  bool any_request = false;  // a marker is never the first of the mail
  std::erase_if(inboxes_[id].mail, [&](const Delivery& early) {
    const Kind kind = early.message.header.kind;
    any_request |= kind != Kind::probe && kind != Kind::marker;
    if (kind != Kind::probe && any_request) return false;
    context_.transmit(early.from, reply_to(early.message.header));
    return true;
  });
}

void Inboxes::open_for_actor(InboxId id, const std::string& name, const ProcId& owner) {
  open(id);
  Inbox& inbox = inboxes_.at(id);
  inbox.senders.insert(owner);
  begin(id, inbox.stats.emplace(id, name.empty() ? "actor" : name), "__init__", kNoCall);
}

HandlerStats::HandlerId Inboxes::begin(InboxId id, HandlerStats& stats, std::string_view method,
                                       CallId call) {
  context_.environment.show_activity(id, stats.name(), method);
  return stats.begin(method, call, context_.environment.now());
}

void Inboxes::end(InboxId id, HandlerStats& stats, HandlerStats::HandlerId handler_id,
                  bool failed) {
  if (handler_id == HandlerStats::kNoHandler) return;
  stats.end(handler_id, failed, context_.environment.now());
  context_.environment.show_activity(id, stats.name(), stats.latest_method());
}

void Inboxes::handled(InboxId id, HandlerStats::HandlerId handler_id, bool failed) {
  Inbox* inbox = find(inboxes_, id);
  if (inbox != nullptr && inbox->stats) end(id, *inbox->stats, handler_id, failed);
}

void Inboxes::detach_handler(InboxId id) {
  Inbox* inbox = find(inboxes_, id);
  if (inbox != nullptr && inbox->stats) inbox->stats->detach();
}

void Inboxes::note_end(HandlerStats& stats, const Failure& why) {
  constexpr std::size_t kFailuresMax = 16;
  constexpr std::size_t kReportBytesMax = 16U << 10U;
  const Instant now = context_.environment.now();
  stats.end_all(why.cause != Cause::stopped, now);
  if (why.cause == Cause::stopped) return;
  if (failures_.size() == kFailuresMax) failures_.pop_front();
  failures_.push_back(telemetry::Json()
                          .set("at", now.time_since_epoch())
                          .set("name", stats.name())
                          .set("summary", why.summary)
                          .set("report", std::string_view(why.report).substr(0, kReportBytesMax)));
}

std::vector<telemetry::Json> Inboxes::report() const {
  constexpr std::size_t kListedMax = 16;
  std::vector<telemetry::Json> actors;
  for (const auto& [id, inbox] : inboxes_) {
    if (!inbox.stats) continue;
    std::size_t queued = 0;
    std::vector<std::string_view> next;
    for (const Delivery& waiting : inbox.mail) {
      if (waiting.message.header.kind != Kind::request || ++queued > kListedMax) continue;
      next.push_back(method_of(waiting.message));
    }
    actors.push_back(inbox.stats->report(context_.environment.now())
                         .set("queued", queued)
                         .set("next", next)
                         .set("stopping", inbox.refusing.has_value()));
  }
  return actors;
}

void Inboxes::withdraw_question(CallId call) {
  Inbox* root = find(inboxes_, kRootInbox);
  if (root == nullptr) return;
  std::erase_if(root->notices, [&](const Delivery& notice) {
    return notice.message.header.kind == Kind::question && notice.message.header.call == call;
  });
}

std::string Inboxes::describe(InboxId id) const {
  const Inbox* inbox = find(inboxes_, id);
  if (inbox == nullptr) return "it has ended";
  std::string line = "it has started on all that it has read";
  if (inbox->stats && inbox->stats->current() != HandlerStats::kNoHandler) {
    const double age = in_seconds(context_.environment.now() - inbox->stats->since());
    line = text("it has been running ", inbox->stats->latest_method(), " for ",
                std::round(age * 10) / 10, " s");
  }
  constexpr std::size_t kNamesMax = 3;
  std::size_t queued = 0;
  for (const Delivery& waiting : inbox->mail) {
    if (waiting.message.header.kind != Kind::request || ++queued > kNamesMax) continue;
    line += text(queued == 1 ? "; queued: " : ", ", method_of(waiting.message));
  }
  return queued > kNamesMax ? text(line, " and ", queued - kNamesMax, " more") : line;
}

void Inboxes::drain(InboxId id, const Failure& why) {
  Inbox* inbox = find(inboxes_, id);
  if (inbox == nullptr || inbox->refusing) return;
  inbox->refusing = why;
  inbox->mail.push_back({context_.self, {.header = {.kind = Kind::stop}, .route = encode(why)}});
  context_.environment.notify(signal_of(id));
}

void Inboxes::close(InboxId id, const Failure& why) {
  closed_.remember(id, why);
  unopened_.erase(id);
  const auto entry = inboxes_.extract(id);
  if (!entry) return;
  if (auto& stats = entry.mapped().stats) note_end(*stats, why);
  for (const ProcId& sender : entry.mapped().senders) tell_closed(sender, id, why);
  context_.environment.notify(signal_of(id));
}

void Inboxes::close_all(const Failure& why) {
  while (!inboxes_.empty()) {
    inboxes_.begin()->second.senders.clear();
    close(inboxes_.begin()->first, why);
  }
}

void Inboxes::add_notice(InboxId id, Delivery notice) {
  Inbox* inbox = find(inboxes_, id);
  const Kind kind = notice.message.header.kind;
  const bool optional = kind == Kind::cancel || kind == Kind::returned;
  if (inbox == nullptr || (optional && inbox->notices.size() >= kNoticesMax)) return;
  inbox->notices.push_back(std::move(notice));
  context_.environment.notify(signal_of(id));
}

std::optional<Delivery> Inboxes::take(InboxId id, bool notices_only) {
  Inbox* inbox = find(inboxes_, id);
  if (inbox == nullptr) {
    const Failure* why = closed_.find(id);
    return Delivery{context_.self,
                    {.header = {.kind = Kind::stop}, .route = encode(why ? *why : Failure{})}};
  }
  if (!notices_only && inbox->stats) end(id, *inbox->stats, inbox->stats->current(), false);
  auto& queue = notices_only || !inbox->notices.empty() ? inbox->notices : inbox->mail;
  while (!queue.empty()) {
    Delivery next = std::move(queue.front());
    queue.pop_front();
    give_credit(next.from, next.message.header);
    const Kind kind = next.message.header.kind;
    for (; !queue.empty() && queue.front().message.header.kind == Kind::marker; queue.pop_front()) {
      context_.transmit(queue.front().from, reply_to(queue.front().message.header));
    }
    if (kind == Kind::request && inbox->stats) {
      next.handler_id = begin(id, *inbox->stats, method_of(next.message), next.message.header.call);
    }
    if (kind != Kind::credit) return next;
  }
  return {};
}

void Inboxes::receive(const ProcId& from, Message message) {
  const Header& header = message.header;
  const InboxId id = header.inbox;
  Inbox* inbox = find(inboxes_, id);
  if (header.kind == Kind::cancel) {
    if (inbox != nullptr) cancel(*inbox, from, std::move(message));
    return;
  }
  if (inbox == nullptr) {
    if (const Failure* why = closed_.find(id)) {
      tell_closed(from, id, *why);
      refuse(from, header, *why);
      return;
    }
    if (id == kRdmaInbox) {
      give_credit(from, header);
      return refuse(from, header, {.report = "its proc was restarted, and has no buffers"});
    }
    inbox = &inboxes_[id];
    unopened_[id] = context_.environment.now() + context_.limits.actor_spawn_timeout;
    context_.environment.tick_by(unopened_[id]);
  }
  inbox->senders.insert(from);
  if (header.kind == Kind::probe && !unopened_.contains(id)) {
    Message state = reply_to(header);
    state.body = Buffer::copy_of(describe(id));
    context_.transmit(from, std::move(state));
  } else if (header.kind == Kind::marker && inbox->mail.empty()) {
    context_.transmit(from, reply_to(header));
  } else if (inbox->refusing) {
    give_credit(from, header);
    refuse(from, header, *inbox->refusing);
  } else {
    method_of(message);  // so that a malformed route is its sender's fault
    inbox->mail.push_back({from, std::move(message)});
    context_.environment.notify(signal_of(id));
  }
}

void Inboxes::refuse(const ProcId& from, const Header& header, const Failure& why) {
  if (header.call != kNoCall) {
    Message refusal = reply_to(header);
    refusal.header.status = Status::refused;
    refusal.route = encode(why);
    context_.transmit(from, std::move(refusal));
  } else if ((header.flags & kReturnable) != 0) {
    context_.transmit(from, {.header = {.kind = Kind::returned, .inbox = header.sender},
                             .route = encode(Returned{{context_.self, header.inbox}, why.report})});
  }
}

void Inboxes::cancel(Inbox& inbox, const ProcId& from, Message message) {
  const auto queued = std::ranges::find_if(inbox.mail, [&](const Delivery& waiting) {
    return waiting.message.header.call == message.header.call && waiting.from == from;
  });
  if (queued == inbox.mail.end()) {
    const InboxId id = message.header.inbox;
    add_notice(id, {from, std::move(message)});
    return;
  }
  // An empty message stays in its place, because its mark also gives credit for the messages before
  // it.
  queued->message = {.header = queued->message.header};
  queued->message.header.kind = Kind::credit;
}

void Inboxes::give_credit(const ProcId& to, const Header& header) {
  if (header.mark == 0) return;
  context_.transmit(to,
                    {.header = {.kind = Kind::credit, .inbox = header.inbox, .mark = header.mark}});
}

void Inboxes::tell_closed(const ProcId& to, InboxId id, const Failure& why) {
  context_.transmit(to, {.header = {.kind = Kind::closed, .inbox = id}, .route = encode(why)});
}

void Inboxes::forget_sender(const ProcId& proc) {
  for (auto& [id, inbox] : inboxes_) inbox.senders.erase(proc);
}

void Inboxes::list_peers(const HostLoss& loss, std::set<ProcId>& found) const {
  for (const auto& [id, inbox] : inboxes_) {
    for (const ProcId& sender : inbox.senders) {
      if (loss.covers(sender.host)) found.insert(sender);
    }
  }
}

void Inboxes::tick(Instant now) {
  for (const auto& [id, deadline] : std::map(unopened_)) {
    if (deadline > now) {
      context_.environment.tick_by(deadline);
    } else {
      close(id, {.report = "the actor does not exist: it ended long ago, or its owner ended before "
                           "spawning it (see actor_spawn_max_idle)"});
    }
  }
}

}  // namespace monarch::actor
