#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "monarch/base/error.h"
#include "monarch/io/black_box.h"
#include "monarch/mesh/agents.h"
#include "monarch/mesh/inspection_responder.h"
#include "monarch/mesh/watchers.h"
#include "monarch/mesh/workers.h"
#include "monarch/supervision/node.h"
#include "monarch/transport/local_network.h"

namespace monarch {

/// These options say how long a wait may last, and what may cut it short.
struct WaitOptions {
  Instant deadline = kNever;
  /// Called after a signal handler ran and ten times a second. It ends the wait by throwing.
  void (*interrupt)() = nullptr;
};

/// The runtime is one proc's `Node`, joined to real links, clocks and threads. Any thread may call
/// any method.
///
/// There is one lock, never held for long, and no thread of ours in the path of a call: the sender
/// writes the ring, and whichever thread takes the lock next reads it. The I/O thread handles what
/// nobody is waiting for.
class Runtime final : private actor::Environment, private transport::LocalNetwork::Listener {
 public:
  /// Work on a large message is interrupted after each step of this size.
  static constexpr std::size_t kStepBytes = 64U << 20U;
  /// A waiting thread stays awake for this long, which covers the round trip of a small call.
  static constexpr Duration kPollWindow = std::chrono::microseconds(60);

  /// Makes this process a controller, with a host agent of its own.
  static std::shared_ptr<Runtime> start(const std::string& agent_program, const Limits& limits);
  /// Starts a runtime for a process that only inspects other jobs, and is not listed among them.
  static std::shared_ptr<Runtime> start_inspector(const std::string& agent_program);
  /// Makes this process the proc that an agent started on `control`, and gives its owner's setup.
  /// The process is ended, with its descendants, if the agent dies.
  static std::pair<std::shared_ptr<Runtime>, std::string> join(io::Fd control);
  ~Runtime() override;

  /// An access holds the runtime's lock, and gives the node after bringing it up to date.
  class Access {
   public:
    explicit Access(Runtime& runtime);
    Access(const Access&) = delete;
    Access& operator=(const Access&) = delete;
    ~Access() { runtime_.run_pending(); }
    supervision::Node* operator->() const { return &runtime_.node_; }
    supervision::Node& operator*() const { return runtime_.node_; }

   private:
    Runtime& runtime_;
    std::scoped_lock<std::mutex> lock_;
  };
  /// Throws in a forked child, which has the memory of a runtime but not its threads.
  Access lock() { return Access(*this); }

  /// Blocks until `ready(node)`, which must only become true together with `signal`.
  /// False at the deadline.
  template <class Ready>
  bool wait(Signal signal, const WaitOptions& wait_options, Ready ready);
  /// Waits like `wait`, but gives up instead of going to sleep.
  template <class Ready>
  bool poll(Signal signal, Ready ready);
  /// Look at what `signal` stands for afterwards: it may have happened already.
  void watch(Signal signal, const std::shared_ptr<Watcher>& watcher);

  /// Memory for one message's body, shared if that is worth it. Throws if it is too large to send.
  Buffer allocate(std::size_t size, void (*interrupt)() = nullptr);
  Buffer body_of(std::string_view bytes);
  /// Blocks until flow control lets `message` go to `recipients`, and then calls `send(node)`.
  /// Throws `mailbox_full` after `send_timeout` without progress.
  template <class Send>
  auto when_room(const actor::Recipients& recipients, const Message& message, void (*interrupt)(),
                 Send send);
  /// As `Node::spawn_procs`.
  Members spawn_procs(InboxId owner, const Members& hosts, const Extent& extent,
                      control::SpawnProcs request);
  Members this_host() const;
  /// Done when the procs have been sent `signal`, and for SIGSTOP, have stopped.
  std::shared_ptr<actor::Call> signal_procs(const Members& procs, int signal);
  void merge_lines(const Members& procs, Duration window);

  /// Runs `use(workers)` under the lock.
  template <class Use>
  auto with_workers(Use use) {
    const Access access = lock();
    return use(workers_);
  }

  template <class Use>
  auto with_responder(Use use) {
    const Access access = lock();
    return use(responder_);
  }
  /// Asks a job of this user's whose controller is on this machine: its host 0, or else a run of
  /// its workers. Each reply is a list of `InspectionResult`s. Throws if there is no such job.
  std::shared_ptr<actor::Call> inspect(HostId job, Ranges::Span hosts, control::Inspect request);
  /// Asks such a job which workers it has.
  std::shared_ptr<actor::Call> list_workers(HostId job);

  /// In the controller, one thread must pass on the procs' output until this is empty, which is
  /// after `close` has begun. While it does not, procs that print a lot wait.
  std::optional<control::Output> next_output();
  /// Done when that thread has dealt with all that was written before. In a proc, done at once.
  std::shared_ptr<actor::Call> flush_output(bool ends_merging_windows = true);
  /// Waits briefly for `flush_output`, unless output is known to be lagging.
  void catch_up_on_output();
  /// What a crash handler writes to this descriptor goes into the report of this proc's death.
  int crash_descriptor() const { return black_box_ ? black_box_->fd() : -1; }

  /// Gives every proc of the job notice. Done when all are ready to be stopped.
  std::shared_ptr<actor::Call> preempt(int signal);
  /// In a proc, this must answer the root's `preempted` notice.
  void ready_to_leave(bool cleans_up);

  /// Begins a graceful end. If the job has failed, busy actors get only `failure_grace`.
  void stop(const std::string& reason, std::optional<Duration> failure_grace = {});
  /// Sends what is still unsent and lets go of everything. A controller's procs have all ended when
  /// it returns. For a graceful end, call `stop` and wait for the root's `stop` first.
  void close(const std::string& reason);
  /// Done when `close` is.
  const std::shared_ptr<actor::Call>& closed() const { return closed_; }

  /// In a proc: a folder that is removed when the job ends, however it ends. It may be empty.
  const std::string& scratch_directory() const { return scratch_; }
  const ProcId& self() const { return self_; }
  bool was_forked() const;

 private:
  Runtime(const ProcId& self, const Limits& limits, io::Fd control, int agent_pid, io::Fd black_box,
          io::Fd history, std::string scratch, std::string agent_program = {});
  static std::shared_ptr<Runtime> start(const std::string& agent_program, const Limits& limits,
                                        io::Fd history);

  Instant now() override { return Clock::now(); }
  void transmit(const ProcId& to, Message message) override;
  void notify(Signal signal) override;
  void tick_by(Instant when) override { ticker_.fire_by(when); }
  void tell_agent(const control::ToAgent& request) override;
  void show_activity(InboxId actor, std::string_view name, std::string_view method) override;
  void forget_activity(InboxId actor) override;
  void warn(const std::string& line) override;
  void deliver(const ProcId& from, Message message) override;
  void dial(const ProcId& to, std::vector<io::Fd> link) override;
  void hung_up(const ProcId& peer) override { node_.proc_dying(peer); }
  void broken(const ProcId& peer, const std::string& reason) override;

  void on_agent_message(control::FromAgent news, std::vector<io::Fd> fds);
  void allow_for_preemption(Duration grace);
  void lose_host(HostId host, const std::string& failure);
  void trim_pool();
  void run_pending();
  bool sleep(Signal signal, std::uint32_t epoch, const WaitOptions& wait_options);

  const ProcId self_;
  const int agent_pid_;  // 0 unless this is the controller
  const bool has_history_;
  const std::uint32_t fork_depth_;
  const std::string scratch_;
  io::EventLoop loop_;
  io::Timer ticker_;
  io::Timer trimmer_;
  Agents agents_;
  transport::LocalNetwork network_;
  Watchers watchers_{network_.doorbell()};
  supervision::Node node_;
  Workers workers_;
  InspectionResponder responder_{loop_, node_};
  std::deque<Message> to_self_;
  std::deque<control::ProcLoss> losses_;
  std::optional<io::BlackBox> black_box_;  // in a proc
  io::Fd output_;                          // in the controller
  std::once_flag closing_;
  const std::shared_ptr<actor::Call> closed_ =
      std::make_shared<actor::Call>(actor::Call{.id = node_.context.ids.next<CallId>()});
  std::thread io_thread_;
};

template <class Ready>
bool Runtime::poll(Signal signal, Ready ready) {
  for (Instant until = kNever;;) {
    const std::uint32_t epoch = network_.doorbell().epoch(signal);
    if (ready(*lock())) return true;
    if (until == kNever) until = Clock::now() + kPollWindow;
    if (!network_.doorbell().poll(signal, epoch, until)) return false;
  }
}

template <class Ready>
bool Runtime::wait(Signal signal, const WaitOptions& wait_options, Ready ready) {
  if (poll(signal, ready)) return true;
  for (;;) {
    const std::uint32_t epoch = network_.doorbell().epoch(signal);
    if (ready(*lock())) return true;
    if (!sleep(signal, epoch, wait_options)) return false;
  }
}

template <class Send>
auto Runtime::when_room(const actor::Recipients& recipients, const Message& message,
                        void (*interrupt)(), Send send) {
  for (;;) {
    std::uint64_t progress = 0;
    Duration timeout{};
    {
      const Access node = lock();
      if (node->outbox.has_room(recipients, message)) return send(*node);
      progress = node->outbox.progress(recipients);
      timeout = node->context.limits.send_timeout;
    }
    if (!wait(kRoomToSend, {Clock::now() + timeout, interrupt}, [&](supervision::Node& node) {
          return node.outbox.has_room(recipients, message) ||
                 node.outbox.progress(recipients) != progress;
        })) {
      throw Error(Code::mailbox_full, "the receiver has made no room for ", in_seconds(timeout),
                  " s and this process's send queue is full: send more slowly, or raise "
                  "send_queue_bytes or send_timeout");
    }
  }
}

}  // namespace monarch
