#include "monarch/supervision/node.h"

#include "monarch/wire/codec.h"

namespace monarch::supervision {
namespace {

bool tells_of_failure(const Message& message) {
  const bool refuses =
      message.header.kind == Kind::closed || message.header.status == Status::refused;
  return refuses && decode<Failure>(message.route).cause != Cause::stopped;
}

}  // namespace

Node::Node(actor::Environment& environment, const ProcId& self, IdSource ids, const Limits& limits)
    : context{environment, self, ids, limits} {
  inboxes.open(kRootInbox);
}

void Node::receive(const ProcId& from, Message message) {
  if ((message.header.flags & kViaGateway) == 0) return take(from, std::move(message));
  const FarEnd sender = take_far_end(message);
  if (sender.index() != 0) throw Error(Code::protocol, "a message has several senders");
  take(std::get<ProcId>(sender), std::move(message));
}

void Node::take(const ProcId& from, Message message) {
  switch (message.header.kind) {
    case Kind::request:
    case Kind::probe:
    case Kind::marker:
    case Kind::cancel:
      inboxes.receive(from, std::move(message));
      return;
    case Kind::reply:
    case Kind::credit:
    case Kind::closed:
      if (tells_of_failure(message) && causes_.holds_back())
        return causes_.add({from, std::move(message)});
      outbox.receive(from, message);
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
    case Kind::dying:
      proc_dying(from);
      return;
    case Kind::doubt:
      causes_.doubt(from.host, decode<Duration>(message.route));
      advance();
      return;
    case Kind::lost: {
      const auto why = decode<Failure>(message.route);
      if (why.restarting) context.transmit(from, {.header = {.kind = Kind::heard}});
      proc_lost(from, why);
      return;
    }
    case Kind::hosts_lost: {
      const auto loss = decode<HostLoss>(message.route);
      if (loss.failure.restarting) context.transmit(from, {.header = {.kind = Kind::heard}});
      hosts_lost(loss);
      if (loss.vacant && context.self == ProcId{host_at(loss.job, 0), kControllerMesh, 0}) {
        vacancies.add(loss.hosts);
        inboxes.add_notice(kRootInbox, {from, std::move(message)});
      }
      advance();
      return;
    }
    case Kind::control:
    case Kind::heard:
    case Kind::preempted:
    case Kind::question:
      throw Error(Code::protocol, "a proc was sent a message that is not for procs");
  }
}

Members Node::spawn_procs(InboxId owner, const Members& hosts, const Extent& extent,
                          control::SpawnProcs request) {
  control::check_proc_count(extent, hosts.count());
  Members procs{hosts.at(0).proc.host, context.ids.next<MeshId>(), Shape(extent), kRootInbox,
                request.restart.restarts_max != 0};
  if (hosts.count() > 1) {
    procs.per_host = static_cast<std::uint32_t>(extent.count() / hosts.count());
    procs.hosts = hosts.view.slice();
  }
  request.limits = context.limits;
  request.owner = context.self;
  request.procs = procs;
  remote_meshes_.start(request);
  owned.adopt_procs(owner, std::move(request.name), procs);
  return procs;
}

void Node::pass_on(actor::Delivery notice) {
  const Header header = notice.message.header;
  if (header.kind != Kind::returned && header.kind != Kind::failed &&
      header.kind != Kind::finished) {
    outbox.receive(notice.from, notice.message);
  } else if (header.kind != Kind::returned) {
    owned.receive(notice.from, notice.message);
  } else if (!root_stop_) {  // while a proc stops, messages are bound to come back
    inboxes.add_notice(header.inbox, std::move(notice));
  }
}

void Node::proc_lost(const ProcId& proc, const Failure& why) {
  admit(proc, why);
  if (proc.mesh == kGatewayMesh && context.is_near(proc.host)) {
    hosts_lost({proc.host, Ranges(0, kHostsMax).without(Ranges::only(index_of(proc.host))), why});
  }
  advance();
}

void Node::hosts_lost(const HostLoss& loss) {
  std::set<ProcId> procs;
  std::set<ProcId> for_good;
  owned.list_peers(loss, procs, for_good);
  outbox.list_peers(loss, procs);
  inboxes.list_peers(loss, procs);
  actors.list_peers(loss, procs);
  causes_.hosts_lost(loss);
  for (const ProcId& proc : causes_.suspects()) {
    if (loss.covers(proc.host)) procs.insert(proc);
  }
  if (loss.failure.restarting) {
    remote_meshes_.move_to_spare(loss, for_good);
  } else {
    outbox.tombstones().lose(loss);
  }
  for (const ProcId& proc : procs) {
    Failure why = loss.failure;
    why.restarting &= !for_good.contains(proc);
    admit(proc, why);
  }
}

void Node::admit(const ProcId& proc, const Failure& why) {
  const auto due = remote_meshes_.admit({proc, why});
  if (due.empty()) causes_.suspect(proc);
  for (const control::ProcLoss& loss : due) act_on(loss.proc, loss.failure);
  if (remote_meshes_.spans_hosts(proc.mesh)) {
    outbox.send_queues().pause(proc.mesh, remote_meshes_.is_regrouping(proc.mesh));
  }
}

void Node::act_on(const ProcId& proc, const Failure& why) {
  // If it was ended for another rank's death, what its actors said since is a consequence of that.
  const bool void_notices = why.restarting && why.cause == Cause::stopped;
  for (actor::Delivery& notice : causes_.proc_lost(proc)) {
    if (!void_notices) pass_on(std::move(notice));
  }
  outbox.proc_lost(proc, why);
  inboxes.forget_sender(proc);
  actors.proc_lost(proc);
  owned.proc_lost(proc, why);
}

void Node::tick() {
  const Instant now = context.environment.now();
  inboxes.tick(now);
  actors.tick(now);
  owned.tick(now);
  advance();
}

StopRequest Node::stop_request(std::string reason) const {
  reason.resize(std::min(reason.size(), kTextBytesMax));
  return {std::move(reason), context.limits.stop_timeout};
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
  proc_lost(context.self, why);
  outbox.fail_all(why);
  inboxes.close_all(why);
}

void Node::advance() {
  outbox.advance();
  remote_meshes_.keep_only([&](MeshId mesh) { return owned.owns(mesh); });
  causes_.set_regrouping(remote_meshes_.any_regrouping());
  while (auto notice = causes_.take()) pass_on(std::move(*notice));
  if (!root_stop_ || !root_stop_->done) return;
  actors.stop_all(stop_request_);
  owned.abandon(kRootInbox, stop_request_);  // whatever it has spawned since
  if (!actors.empty() || !owned.empty()) return;
  outbox.send_queues().flush_all();
  inboxes.drain(kRootInbox, {.report = stop_request_.reason});
}

}  // namespace monarch::supervision
