#include "monarch/supervision/node.h"

#include "monarch/wire/codec.h"

namespace monarch {

Node::Node(Environment& environment, const ProcId& self, IdSource ids, const Limits& limits)
    : around{environment, self, ids, limits} {
  inboxes.open(kRootInbox);
}

void Node::receive(const ProcId& from, Message message) {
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
    case Kind::spawn:
      actors.spawn(from, std::move(message));
      return;
    case Kind::stop:
      actors.stop(message.header.inbox, decode<StopRequest>(message.route));
      return;
    case Kind::stop_proc:
      stop_proc(decode<StopRequest>(message.route));
      return;
    case Kind::failed:
      decode<Failure>(message.route);  // so that a malformed one is its sender's fault
      [[fallthrough]];
    case Kind::finished:
    case Kind::returned:
      causes_.add({from, std::move(message)});
      advance();
      return;
  }
}

void Node::pass_on(Delivery notice) {
  const Header header = notice.message.header;
  if (header.kind != Kind::returned) {
    owned.receive(notice.from, notice.message);
  } else if (!root_stop_) {  // while a proc stops, messages are bound to come back
    inboxes.add_notice(header.inbox, std::move(notice));
  }
}

void Node::proc_lost(const ProcId& proc, const Failure& why) {
  // If it was ended for another rank's death, what its actors said since is a consequence of that.
  const bool void_notices = why.restarting && why.cause == Cause::stopped;
  for (Delivery& notice : causes_.proc_lost(proc)) {
    if (!void_notices) pass_on(std::move(notice));
  }
  outbox.proc_lost(proc, why);
  inboxes.forget_sender(proc);
  actors.proc_lost(proc);
  owned.proc_lost(proc, why);
  advance();
}

void Node::tick() {
  const Instant now = around.environment.now();
  inboxes.tick(now);
  actors.tick(now);
  owned.tick(now);
  advance();
}

StopRequest Node::stop_request(std::string reason) const {
  reason.resize(std::min(reason.size(), kTextBytesMax));
  return {std::move(reason), around.limits.stop_timeout};
}

void Node::stop_proc(const StopRequest& request) {
  if (root_stop_ && request.timeout >= stop_request_.timeout) return;
  stop_request_ = request;
  root_stop_ = owned.stop_all(kRootInbox, request);
  advance();
}

void Node::finish_actor(InboxId id) {
  actors.finish(id);
  advance();
}

void Node::close(const Failure& why) {
  proc_lost(around.self, why);
  outbox.fail_all(why);
  inboxes.close_all(why);
}

void Node::advance() {
  while (auto notice = causes_.take()) pass_on(std::move(*notice));
  if (!root_stop_ || !root_stop_->done) return;
  actors.stop_all(stop_request_);
  owned.abandon(kRootInbox, stop_request_);  // whatever it has spawned since
  if (!actors.empty() || !owned.empty()) return;
  outbox.lanes().flush_all();
  inboxes.drain(kRootInbox, {.report = stop_request_.reason});
}

}  // namespace monarch
