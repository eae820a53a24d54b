#include "monarch/mesh/runtime.h"

#include <unistd.h>

#include "monarch/io/process.h"
#include "monarch/io/threads.h"
#include "monarch/telemetry/history.h"
#include "monarch/wire/codec.h"

namespace monarch {
namespace {

using namespace std::chrono_literals;

constexpr Duration kInterruptInterval = 100ms;
// How long a closing proc waits for peers to take its last messages. Then they are lost.
constexpr Duration kFlushTimeout = 5s;
constexpr Duration kLastOutputTimeout = 2s;

void clamp(std::uint64_t& /*bytes*/) {}
void clamp(Duration& timeout) { timeout = std::min<Duration>(timeout, std::chrono::years(10)); }

// So that sums of time-outs fit in an `Instant`.
Limits clamped(Limits limits) {
  std::apply([](auto&... field) { (clamp(field), ...); }, limits.fields());
  return limits;
}

// A forked child must leave alone what it shares with its parent.
void destroy(Runtime* runtime) {
  if (!runtime->was_forked()) delete runtime;
}

}  // namespace

std::shared_ptr<Runtime> Runtime::start(const std::string& agent_program, const Limits& limits) {
  io::fill_standard_descriptors();
  return start(agent_program, limits, telemetry::open_history());
}

std::shared_ptr<Runtime> Runtime::start_inspector(const std::string& agent_program) {
  io::fill_standard_descriptors();
  return start(agent_program, {}, {});
}

std::shared_ptr<Runtime> Runtime::start(const std::string& agent_program, const Limits& limits,
                                        io::Fd history) {
  const HostId host = host_at(HostId{io::random_number()}, 0);
  auto [control, agent] = start_agent(agent_program, host);
  return {new Runtime({host, kControllerMesh, 0}, limits, std::move(control), agent, {},
                      std::move(history), {}, agent_program),
          destroy};
}

std::pair<std::shared_ptr<Runtime>, std::string> Runtime::join(io::Fd control) {
  // While this proc lives, its descendants stay its own. So the agent can end every stray it finds.
  io::adopt_orphans();
  auto [welcome, black_box] = read_welcome(control);
  return {std::shared_ptr<Runtime>(
              new Runtime(welcome.proc, welcome.limits, std::move(control), 0, std::move(black_box),
                          telemetry::open_history(), welcome.scratch),
              destroy),
          std::move(welcome.setup)};
}

Runtime::Runtime(const ProcId& self, const Limits& limits, io::Fd control, int agent_pid,
                 io::Fd black_box, io::Fd history, std::string scratch, std::string agent_program)
    : self_(self),
      agent_pid_(agent_pid),
      has_history_(history),
      fork_depth_(io::fork_depth()),
      scratch_(std::move(scratch)),
      loop_([this] { run_pending(); }),
      ticker_(loop_, [this] { node_.tick(); }),
      trimmer_(loop_, [this] { trim_pool(); }),
      agents_(loop_, std::bind_front(&Runtime::on_agent_message, this),
              std::bind_front(&Runtime::lose_host, this), std::bind_front(&Runtime::notify, this)),
      network_(loop_, self, *this),
      node_(*this, self, IdSource(io::random_number()), clamped(limits)),
      workers_(loop_, node_, std::move(agent_program)) {
  io::allow_many_descriptors();
  std::vector<io::Fd> with_hello;
  if (black_box) {
    black_box_.emplace(std::move(black_box));
  } else {
    std::tie(output_, with_hello.emplace_back()) = io::socket_pair();
    with_hello.push_back(io::listen_local(control::socket_name(self.host)));
  }
  if (history) with_hello.push_back(std::move(history));
  agents_.add(self.host, std::move(control), std::move(with_hello));
  io_thread_ = io::start_thread("monarch-io", [this] { loop_.run(); });
}

Runtime::~Runtime() { close("the runtime was destroyed"); }

bool Runtime::was_forked() const { return io::fork_depth() != fork_depth_; }

Runtime::Access::Access(Runtime& runtime)
    : runtime_(runtime),
      lock_(!runtime.was_forked()
                ? runtime.loop_.mutex()
                : throw Error(Code::system,
                              "monarch cannot be used in a process forked from one that uses it: "
                              "start the child with multiprocessing's 'spawn' or 'forkserver'")) {
  runtime_.network_.drain();
  runtime_.run_pending();
}

// Delivers this proc's messages to itself, and the news of lost procs. Both were queued because the
// node and the network may not be entered again from their own callbacks.
void Runtime::run_pending() {
  while (!to_self_.empty() || !losses_.empty()) {
    if (!to_self_.empty()) {
      Message message = std::move(to_self_.front());
      to_self_.pop_front();
      node_.receive(self_, std::move(message));
    } else {
      const control::ProcLoss lost = std::move(losses_.front());
      losses_.pop_front();
      network_.drop(lost.proc);
      if (lost.failure.restarting)
        agents_.send_if_connected(lost.proc.host, control::Heard{lost.proc});
      node_.proc_lost(lost.proc, lost.failure);
    }
  }
}

bool Runtime::sleep(Signal signal, std::uint32_t epoch, const WaitOptions& wait_options) {
  const Instant now = Clock::now();
  if (now >= wait_options.deadline) return false;
  if (wait_options.interrupt == nullptr) {
    network_.doorbell().sleep(signal, epoch, wait_options.deadline);
    return true;
  }
  // Traffic for other threads can keep ending the sleep early, so the clock decides too.
  thread_local Instant next_interrupt;
  const Instant until = std::min(wait_options.deadline, now + kInterruptInterval);
  if (!network_.doorbell().sleep(signal, epoch, until) || now >= next_interrupt) {
    next_interrupt = now + kInterruptInterval;
    wait_options.interrupt();
  }
  return true;
}

void Runtime::watch(Signal signal, const std::shared_ptr<Watcher>& watcher) {
  const Access access = lock();
  watchers_.add(signal, watcher);
}

Buffer Runtime::allocate(std::size_t size, void (*interrupt)()) {
  if (size < transport::SegmentPool::kBytesMin) return Buffer::allocate(size);
  std::optional<transport::SegmentPool::Allocation> pooled;
  {
    const Access node = lock();
    node->outbox.check_size(size);
    pooled = network_.pool().allocate(size, node->context.limits.segment_pool_bytes, now());
    trimmer_.fire_by(now() + transport::SegmentPool::kIdleTimeout);
  }
  if (!pooled) return Buffer::allocate(size);
  for (std::size_t done = 0; pooled->untouched && done < size; done += kStepBytes) {
    if (done != 0 && interrupt != nullptr) interrupt();
    pooled->untouched->populate(done, std::min(kStepBytes, size - done));
  }
  return std::move(pooled->buffer);
}

Buffer Runtime::body_of(std::string_view bytes) {
  Buffer body = allocate(bytes.size());
  bytes.copy(body.data(), bytes.size());
  return body;
}

void Runtime::trim_pool() {
  if (network_.trim(now())) trimmer_.fire_by(now() + (transport::SegmentPool::kIdleTimeout / 2));
}

Members Runtime::spawn_procs(InboxId owner, const Members& hosts, const Extent& extent,
                             control::SpawnProcs request) {
  return lock()->spawn_procs(owner, hosts, extent, std::move(request));
}

void Runtime::stop(const std::string& reason, std::optional<Duration> failure_grace) {
  const Access node = lock();
  StopRequest request = node->stop_request(reason);
  if (failure_grace) request = {request.reason, std::min(request.timeout, *failure_grace), true};
  workers_.release_the_silent(request.timeout);
  node->stop_proc(request);
}

void Runtime::close(const std::string& reason) {
  std::call_once(closing_, [&] {
    if (with_workers([](const Workers& workers) { return workers.any(); })) {
      const auto flush = flush_output();
      wait(signal_of(flush->id), {now() + kLastOutputTimeout},
           [&](supervision::Node&) { return flush->done; });
    }
    for (const Instant deadline = now() + kFlushTimeout; now() < deadline;) {
      {
        const Access access = lock();
        if (network_.flushed() && agents_.flushed()) break;
      }
      std::this_thread::sleep_for(1ms);
    }
    {
      const Access node = lock();
      if (agent_pid_ == 0) agents_.send_if_connected(self_.host, control::Leaving{reason});
      agents_.close_all();
      const Failure stopped{.report = text("the runtime has shut down: ", reason)};
      for (const ProcId& peer : network_.drop_all({})) node->proc_lost(peer, stopped);
      node->close(stopped);
    }
    loop_.stop();
    io_thread_.join();
    if (has_history_) telemetry::close_history();
    if (agent_pid_ != 0) io::reap(agent_pid_);
    const Access access = lock();
    closed_->done = true;
    notify(signal_of(closed_->id));
  });
}

void Runtime::transmit(const ProcId& to, Message message) {
  if (to == self_) {
    to_self_.push_back(std::move(message));
  } else {
    network_.send(to, std::move(message));
  }
}

void Runtime::notify(Signal signal) {
  network_.doorbell().wake(signal);
  watchers_.fire(signal);
}

void Runtime::tell_agent(const control::ToAgent& request) {
  // A request for procs that is dropped would leave their owner waiting.
  const bool needs_agent = std::holds_alternative<control::SpawnProcs>(request);
  if (needs_agent) {
    agents_.send(self_.host, request);
  } else {
    agents_.send_if_connected(self_.host, request);
  }
}

void Runtime::show_activity(InboxId actor, std::string_view name, std::string_view method) {
  if (black_box_) black_box_->record(actor, name, method);
}

void Runtime::forget_activity(InboxId actor) {
  if (black_box_) black_box_->forget(actor);
}

// Through the agent, because a write to a full stderr would block with the lock held.
void Runtime::warn(const std::string& line) {
  agents_.send_if_connected(self_.host, control::Warn{line});
}

void Runtime::deliver(const ProcId& from, Message message) {
  node_.receive(from, std::move(message));
}

void Runtime::dial(const ProcId& to, std::vector<io::Fd> link) {
  agents_.send(to.host, control::Dial{self_, to}, std::move(link));
}

void Runtime::broken(const ProcId& peer, const std::string& reason) {
  // A proc that its owner cannot reach could never be stopped. The agent will report its end.
  if ((node_.owned.owns(peer.mesh) || peer == gateway_of(self_.host)) &&
      agents_.is_connected(peer.host)) {
    // A worker's gateway serves other jobs too, and a proc is of no use without it.
    const bool ends_self = peer.mesh == kGatewayMesh && agent_pid_ == 0;
    agents_.send_if_connected(
        peer.host, ends_self ? control::EndProc{self_, "it lost the link to its gateway: " + reason}
                             : control::EndProc{peer, "its owner lost the link to it: " + reason});
    return;
  }
  losses_.push_back({peer,
                     {.cause = Cause::died,
                      .report = text("the proc cannot be reached: ", reason),
                      .summary = "could not be reached"}});
}

void Runtime::on_agent_message(control::FromAgent news, std::vector<io::Fd> fds) {
  if (const auto* dialled = std::get_if<control::Dial>(&news)) {
    network_.accept(dialled->from, std::move(fds));
  } else if (const auto* lost = std::get_if<control::Lost>(&news)) {
    losses_.insert(losses_.end(), lost->losses.begin(), lost->losses.end());
  } else if (const auto* stop = std::get_if<control::Stop>(&news)) {
    node_.stop_proc({stop->reason, stop->timeout, true});
  } else if (const auto* notice = std::get_if<control::Notice>(&news)) {
    allow_for_preemption(notice->grace);
    node_.inboxes.add_notice(kRootInbox, {self_, {{.kind = Kind::preempted}, encode(*notice)}});
  } else if (const auto* inspect = std::get_if<control::Inspect>(&news)) {
    responder_.ask(*inspect);
  } else {
    const auto& done = std::get<control::Done>(news);
    agents_.answered(done.call, done.body);
  }
  run_pending();
}

void Runtime::lose_host(HostId host, const std::string& failure) {
  if (host == self_.host && agent_pid_ == 0) {
    io::end_descendants();
    if (failure.empty()) {
      io::remove_scratch_directory(scratch_);
    } else {  // the agent lives, and shows this as the last output
      std::fprintf(stderr, "monarch: this proc %s\n", failure.c_str());
    }
    _exit(1);
  }
  const Failure why{
      .cause = Cause::died,
      .report = text("the host agent on ", io::host_name(), " ended, and its procs with it",
                     failure.empty() ? "" : ", because this process " + failure),
      .summary = "the host agent ended",
      .host = io::host_name()};
  for (const ProcId& peer : network_.drop_all(host)) node_.proc_lost(peer, why);
}

}  // namespace monarch
