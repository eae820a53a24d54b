#include "monarch/supervision/local_actors.h"

#include "monarch/wire/codec.h"

namespace monarch {

void LocalActors::spawn(const ProcId& owner, Message message) {
  const InboxId id = message.header.inbox;
  const auto birth = decode<Birth>(message.route);
  const Point point(message.header.rank, birth.view);
  const std::string name = birth.name + (birth.view.labels().empty() ? "" : point.to_string());
  actors_[id] = {.owner = owner, .name = name};
  if (stopping_all_) {
    stop(id, *stopping_all_);
    finish(id);
    return;
  }
  inboxes_.open(id);
  inboxes_.add_notice(kRootInbox, {owner, std::move(message)});
}

void LocalActors::stop(InboxId id, const std::string& reason) {
  Actor* actor = find(actors_, id);
  if (actor == nullptr || actor->deadline != kNever) return;
  actor->stopped.report = text("actor ", actor->name, " was stopped: ", reason);
  inboxes_.drain(id, actor->stopped);
  set_deadline(*actor, around_.limits.stop_timeout);
}

void LocalActors::stop_all(const std::string& reason) {
  if (stopping_all_) return;
  stopping_all_ = reason;
  for (const auto& [id, actor] : actors_) {
    if (actor.owner != around_.self) stop(id, reason);
  }
}

void LocalActors::fail(InboxId id, const Failure& why) {
  Actor* actor = find(actors_, id);
  if (actor == nullptr || std::exchange(actor->failed, true)) return;
  tell_owner(*actor, {.header = {.kind = Kind::failed, .inbox = id}, .route = encode(why)});
  inboxes_.close(id, why);
  if (actor->deadline == kNever) set_deadline(*actor, around_.limits.stop_timeout);
}

void LocalActors::begin_cleanup(InboxId id) {
  Actor* actor = find(actors_, id);
  if (actor == nullptr) return;
  actor->cleaning_up = true;
  set_deadline(*actor, around_.limits.cleanup_timeout);
}

void LocalActors::finish(InboxId id) {
  const auto entry = actors_.extract(id);
  if (!entry) return;
  inboxes_.close(id, entry.mapped().stopped);
  owned_.abandon(id, "its owner ended");
  tell_owner(entry.mapped(), {.header = {.kind = Kind::finished, .inbox = id}});
}

void LocalActors::set_deadline(Actor& actor, Duration timeout) {
  actor.deadline = around_.environment.now() + timeout;
  around_.environment.tick_by(actor.deadline);
}

void LocalActors::tell_owner(const Actor& actor, Message message) {
  if (actor.owner) around_.environment.transmit(*actor.owner, std::move(message));
}

void LocalActors::proc_lost(const ProcId& proc) {
  for (auto& [id, actor] : actors_) {
    if (actor.owner != proc) continue;
    actor.owner.reset();
    stop(id, "its owner ended");
  }
}

void LocalActors::tick(Instant now) {
  for (auto next = actors_.begin(); next != actors_.end();) {
    const auto& [id, actor] = *next++;
    if (actor.deadline > now) {
      around_.environment.tick_by(actor.deadline);
      continue;
    }
    if (actor.cleaning_up) {
      fail(id, {.cause = Cause::error,
                .report = text("actor ", actor.name, " failed: its cleanup took over ",
                               in_seconds(around_.limits.cleanup_timeout),
                               " s (see cleanup_timeout)")});
    } else {
      const std::size_t dropped = inboxes_.close(id, actor.stopped);
      around_.environment.warn(text("gave up on actor ", actor.name, ", still busy ",
                                    in_seconds(around_.limits.stop_timeout),
                                    " s after it was told to stop, and on ", dropped,
                                    " messages queued for it (see stop_actor_timeout)"));
    }
    any_abandoned_ = true;
    finish(id);
  }
}

}  // namespace monarch
