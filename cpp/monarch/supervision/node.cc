#include "monarch/supervision/node.h"

namespace monarch {

Node::Node(Environment& environment, const ProcId& self, IdSource ids, const Limits& limits)
    : around{environment, self, ids, limits} {
  inboxes.open(kRootInbox);
}

void Node::receive(const ProcId& from, Message message) {
  const InboxId inbox = message.header.inbox;
  switch (message.header.kind) {
    case Kind::request:
    case Kind::probe:
    case Kind::cancel:
      inboxes.receive(from, std::move(message));
      return;
    case Kind::reply:
    case Kind::credit:
    case Kind::closed:
      outbox.receive(from, std::move(message));
      return;
    case Kind::returned:
      // While a proc stops, messages are bound to come back.
      if (!root_stop_) inboxes.add_notice(inbox, {from, std::move(message)});
      return;
    case Kind::spawn:
      actors.spawn(from, std::move(message));
      return;
    case Kind::stop:
      actors.stop(inbox, message.route);
      return;
    case Kind::stop_proc:
      stop_proc(message.route);
      return;
    case Kind::failed:
    case Kind::finished:
      owned.receive(from, message);
      continue_stopping();
      return;
  }
}

void Node::proc_lost(const ProcId& proc, const Failure& why) {
  owned.proc_lost(proc, why);
  outbox.proc_lost(proc, why);
  inboxes.forget_sender(proc);
  actors.proc_lost(proc);
  continue_stopping();
}

void Node::tick() {
  const Instant now = around.environment.now();
  inboxes.tick(now);
  actors.tick(now);
  owned.tick(now);
  continue_stopping();
}

void Node::stop_proc(const std::string& reason) {
  if (root_stop_) return;
  stop_reason_ = reason;
  root_stop_ = owned.stop_all(kRootInbox, reason);
  continue_stopping();
}

void Node::finish_actor(InboxId id) {
  actors.finish(id);
  continue_stopping();
}

void Node::close(const Failure& why) {
  proc_lost(around.self, why);
  outbox.fail_all(why);
  inboxes.close_all(why);
}

void Node::continue_stopping() {
  if (!root_stop_ || !root_stop_->done) return;
  actors.stop_all(stop_reason_);
  owned.abandon(kRootInbox, stop_reason_);  // whatever it has spawned since
  if (!actors.empty() || !owned.empty()) return;
  outbox.lanes().flush_all();
  inboxes.drain(kRootInbox, {.report = stop_reason_});
}

}  // namespace monarch
