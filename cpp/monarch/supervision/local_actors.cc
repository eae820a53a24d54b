#include "monarch/supervision/local_actors.h"

#include "monarch/wire/codec.h"

namespace monarch::supervision {

void LocalActors::spawn(const ProcId& owner, Message message) {
  const InboxId id = message.header.inbox;
  // An owner sends it again for each predecessor whose death it hears of.
  if (actors_.contains(id) || finished_.find(id) != nullptr) return;
  const auto spawn_info = decode<SpawnInfo>(message.route);
  const Point point(message.header.rank, spawn_info.view);
  const std::string name =
      spawn_info.name + (spawn_info.view.labels().empty() ? "" : point.to_string());
  actors_[id] = {.owner = owner, .name = name};
  inboxes_.open_for_actor(id, spawn_info.name, owner);
  if (stopping_all_) {
    stop(id, *stopping_all_);
    finish(id);
  } else {
    inboxes_.add_notice(kRootInbox, {owner, std::move(message)});
  }
}

void LocalActors::stop(InboxId id, const StopRequest& request) {
  Actor* actor = find(actors_, id);
  if (actor == nullptr) {  // as after a restart, for an actor that is not rebuilt
    inboxes_.close(id, {.report = text("the actor was stopped: ", request.reason)});
    return;
  }
  allow(*actor, request);
  inboxes_.drain(id, stopped(*actor));
}

void LocalActors::stop_all(const StopRequest& request) {
  if (stopping_all_ && stopping_all_->timeout <= request.timeout) return;
  stopping_all_ = request;
  for (const auto& [id, actor] : actors_) {
    if (actor.owner != context_.self) stop(id, request);
  }
}

void LocalActors::fail(InboxId id, Failure why) {
  for (std::string* part : {&why.report, &why.summary})
    part->resize(std::min(part->size(), kTextBytesMax));
  Actor* actor = find(actors_, id);
  if (actor == nullptr || std::exchange(actor->failed, true)) return;
  tell_owner(*actor, {.header = {.kind = Kind::failed, .inbox = id}, .route = encode(why)});
  inboxes_.close(id, why);
  allow(*actor, {"it failed", context_.limits.stop_timeout});
}

std::shared_ptr<actor::Call> LocalActors::stop_owned(InboxId id) {
  return owned_.stop_all(id, for_owned(find(actors_, id)));
}

void LocalActors::begin_cleanup(InboxId id) {
  Actor* actor = find(actors_, id);
  if (actor == nullptr) return;
  actor->cleaning_up = true;
  actor->deadline = context_.environment.now() + context_.limits.cleanup_timeout;
  context_.environment.tick_by(actor->deadline);
  context_.environment.show_activity(id, actor->name, "__cleanup__");
}

void LocalActors::finish(InboxId id) {
  const auto entry = actors_.extract(id);
  // Even if it was abandoned before: it may have spawned more since.
  owned_.abandon(id, for_owned(entry ? &entry.mapped() : nullptr));
  if (!entry) return;
  finished_.remember(id, true);
  inboxes_.close(id, stopped(entry.mapped()));
  context_.environment.forget_activity(id);
  tell_owner(entry.mapped(), {.header = {.kind = Kind::finished, .inbox = id}});
}

void LocalActors::allow(Actor& actor, const StopRequest& request) {
  const Instant deadline = context_.environment.now() + request.timeout;
  if (actor.cleaning_up || deadline >= actor.deadline) return;
  actor.stop = request;
  actor.deadline = deadline;
  context_.environment.tick_by(deadline);
}

Failure LocalActors::stopped(const Actor& actor) {
  return {.report = text("actor ", actor.name,
                         " was stopped: ", actor.stop ? actor.stop->reason : "it ended")};
}

StopRequest LocalActors::for_owned(const Actor* actor) const {
  StopRequest request{.timeout = context_.limits.stop_timeout};
  if (actor != nullptr && actor->stop) request = *actor->stop;
  request.reason = "its owner ended";
  return request;
}

void LocalActors::tell_owner(const Actor& actor, Message message) {
  if (actor.owner) context_.transmit(*actor.owner, std::move(message));
}

void LocalActors::proc_lost(const ProcId& proc) {
  for (auto& [id, actor] : actors_) {
    if (actor.owner != proc) continue;
    actor.owner.reset();
    stop(id, for_owned(nullptr));
  }
}

void LocalActors::list_peers(const HostLoss& loss, std::set<ProcId>& found) const {
  for (const auto& [id, actor] : actors_) {
    if (actor.owner && loss.covers(actor.owner->host)) found.insert(*actor.owner);
  }
}

void LocalActors::tick(Instant now) {
  for (auto next = actors_.begin(); next != actors_.end();) {
    const auto& [id, actor] = *next++;
    if (actor.deadline > now) {
      context_.environment.tick_by(actor.deadline);
      continue;
    }
    if (actor.cleaning_up) {
      const std::string what =
          text("its cleanup took over ", in_seconds(context_.limits.cleanup_timeout), " s");
      fail(id, {.cause = Cause::error,
                .report = text("actor ", actor.name, " failed: ", what, " (see cleanup_timeout)"),
                .summary = what});
    } else if (actor.stop && !actor.stop->quietly && !actor.failed) {
      const std::string state = inboxes_.describe(id);
      context_.environment.warn(
          text("gave up on actor ", actor.name, " ", in_seconds(actor.stop->timeout),
               " s after it was told to stop (see stop_actor_timeout): ", state));
    }
    any_abandoned_ = true;
    finish(id);
  }
}

}  // namespace monarch::supervision
