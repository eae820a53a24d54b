#include "monarch/sim/process.h"

#include "monarch/sim/cluster.h"

namespace monarch::sim {
namespace {

using namespace std::chrono_literals;

constexpr Duration kLinkDelayMax = 20ms;

}  // namespace

Process::Process(Host& host, const ProcId& id)
    : host(host), time(host.cluster.time), id(id), incarnation(++host.cluster.incarnations) {}

void Process::later(Duration delay, std::function<void()> action, Noise noise) {
  time.at(
      time.now() + delay,
      [self = shared_from_this(), action = std::move(action)]() mutable {
        if (!self->alive) return;
        self->due_.push_back(std::move(action));
        self->run_due();
      },
      noise);
}

void Process::run_due() {
  while (alive && !due_.empty() && time.now() >= frozen_until_) {
    const auto action = std::move(due_.front());
    due_.pop_front();
    action();
    if (alive) run_pending();
  }
  if (!alive || due_.empty() || std::exchange(wakes_at_, frozen_until_) == frozen_until_) return;
  time.at(frozen_until_, [self = shared_from_this()] { self->run_due(); });
}

void Process::freeze(Duration duration) {
  frozen_until_ = std::max(frozen_until_, time.now() + duration);
}

Duration Process::work() {
  if (time.latencies.message_cost == 0s) return {};
  frozen_until_ = std::max(frozen_until_, time.now()) + time.latencies.message_cost;
  return frozen_until_ - time.now();
}

void Process::set_alarm(Instant when, Noise noise) {
  if (when >= alarm_) return;
  alarm_ = when;
  const auto ring = [this, when] {
    if (alarm_ != when) return;
    alarm_ = kNever;
    tick();
  };
  later(when - time.now(), ring, noise);
}

void Process::die(bool crash) {
  alive = false;
  due_.clear();
  if (crash) cut_at_ = time.now() - time.jitter(kLinkDelayMax);
}

void Process::announce(const Failure& why) {
  for (const auto& [number, weak] : peers_) {
    const auto peer = weak.lock();
    if (peer && peer->alive) peer->hear_of_loss(id, why);
  }
}

void Process::arrive_from(const ProcId& from, Duration delay, std::function<void()> action) {
  Instant& last = last_arrival_[from];
  last = std::max(last, time.now() + delay + (from == id ? 0s : time.jitter(kLinkDelayMax)));
  later(last - time.now(), std::move(action));
}

void Process::send(const ProcId& to, const Message& message) {
  if (!links_.contains(to)) {
    if (!unheard_losses_.contains(to)) {
      if (host.hold_if_unknown(*this, to, message)) return;
      if (const Failure* why = host.why_ended(to)) hear_of_loss(to, *why);
    }
    links_[to] = unheard_losses_.contains(to) ? nullptr : host.process(to);
  }
  ++messages_sent;
  const auto receiver = links_[to].lock();
  if (!receiver || !receiver->alive) return;
  receiver->subscribe(*this);
  subscribe(*receiver);
  receiver->arrive_from(
      id, work(), [sender = shared_from_this(), to = receiver.get(), sent = time.now(), message] {
        if (sent > sender->cut_at_) return;
        to->links_.try_emplace(sender->id, sender);
        to->host.cluster.note_arrival(to->incarnation);
        to->work();
        to->receive(sender->id, message);
      });
}

void Process::hear_of_loss(const ProcId& proc, const Failure& why) {
  unheard_losses_.insert(proc);
  arrive_from(proc, {}, [this, proc] { peer_dying(proc); });
  arrive_from(proc, {}, [this, proc, why] {
    unheard_losses_.extract(proc);
    links_.erase(proc);
    peer_lost(proc, why);
  });
}

Proc::Proc(Host& host, const ProcId& id)
    : Process(host, id), node(*this, id, IdSource(time.random()), host.cluster.limits) {}

void Proc::notify(Signal signal) {
  later(time.jitter(1ms), [this, signal] { host.cluster.program.signalled(*this, signal); });
}

void Proc::tell_agent(const control::ToAgent& request) { host.request(id, request); }

void Proc::receive(const ProcId& from, const Message& message) {
  host.cluster.program.arriving(*this, from, message);
  node.receive(from, message);
}

}  // namespace monarch::sim
