#include "monarch/rdma/service.h"

#include <algorithm>

#include "monarch/rdma/owner.h"
#include "monarch/telemetry/history.h"

namespace monarch::rdma {
namespace {

// A larger transfer is shared among the connections, and takes turns with others.
constexpr std::size_t kWorkRequestBytesMax = 16U << 20U;
constexpr Duration kSweepInterval = std::chrono::milliseconds(50);

struct Batch {
  ProcId owner;
  WorkRequest work;
  std::size_t bytes = 0;
};

std::vector<Batch> batches_of(const std::vector<Copy>& copies, const ProcId& self) {
  std::vector<Batch> batches;
  std::map<std::tuple<ProcId, bool, bool, bool>, std::size_t> open;
  for (const Copy& copy : copies) {
    const Handle& buffer = copy.buffer;
    if (copy.offset > buffer.size || copy.local.size > buffer.size - copy.offset) {
      throw Error(Code::invalid_argument, copy.local.size, " bytes at offset ", copy.offset,
                  " are outside the buffer of ", buffer.size);
    }
    // Within a proc the two may overlap, which only a single copy gets right.
    const std::size_t step = buffer.owner == self ? copy.local.size : kWorkRequestBytesMax;
    std::size_t at = 0;
    do {
      const std::size_t size = std::min(step, copy.local.size - at);
      const auto [entry, is_new] =
          open.try_emplace({buffer.owner, copy.writes, buffer.on_gpu, copy.local.gpu.has_value()});
      if (is_new || batches[entry->second].bytes + size > kWorkRequestBytesMax ||
          batches[entry->second].work.ranges.size() == kRangesMax) {
        entry->second = batches.size();
        batches.push_back({buffer.owner, {.writes = copy.writes, .remote_on_gpu = buffer.on_gpu}});
      }
      Batch& batch = batches[entry->second];
      batch.work.ranges.push_back({buffer.id, copy.offset + at, size});
      batch.work.local.push_back(copy.local.part(at, size));
      batch.work.guards.insert(batch.work.guards.end(), copy.guards.begin(), copy.guards.end());
      batch.bytes += size;
      at += size;
    } while (at < copy.local.size);
  }
  return batches;
}

}  // namespace

struct Service::Transfer {
  std::shared_ptr<actor::Call> call;
  std::uint64_t token = 0;
  Instant began;
  Duration timeout{};
  std::vector<device::Fence> fences;

  std::mutex mutex;
  std::size_t requests_left = 0;
  std::vector<TransferStats> stats;
  std::string error;
  std::atomic<bool> failed = false;

  Instant deadline() const { return began + timeout; }
  std::string lateness() const { return text("it timed out after ", in_seconds(timeout), " s"); }
};

Service::Service(std::shared_ptr<Runtime> runtime, Settings settings)
    : state_(std::move(runtime), std::move(settings)) {
  state_.connector.emplace([this](const std::string&, std::unique_ptr<bulk::Pipe> pipe) {
    const std::scoped_lock lock(mutex_);
    state_.require_open();
    threads_.start("monarch-owner",
                   [this, held = std::make_shared<decltype(pipe)>(std::move(pipe))] {
                     serve_pipe(state_, std::move(*held));
                   });
  });
  state_.runtime->lock()->inboxes.open(kRdmaInbox);
  threads_.start("monarch-rdma", [this] { serve_requests(state_); });
}

void Service::close() {
  std::call_once(close_once_, [this] {
    state_.registry.close();
    std::unique_lock lock(mutex_);
    state_.closing = true;
    for (auto& [owner, queue] : queues_) queue.filled.notify_all();
    lock.unlock();
    state_.runtime->lock()->inboxes.close(kRdmaInbox, {.report = "its proc has stopped"});
    threads_.join();
    state_.connector.reset();
    state_.completions.close();
  });
}

Handle Service::expose(Region region) {
  state_.require_open();
  Handle handle{state_.runtime->self(), 0, region.memory.size, region.writable,
                region.memory.gpu.has_value()};
  handle.id = state_.registry.add(std::move(region));
  return handle;
}

Ticket Service::transfer(const std::vector<Copy>& copies, Duration timeout, std::uint64_t token) {
  std::vector<Batch> batches = batches_of(copies, state_.runtime->self());
  const auto transfer = std::make_shared<Transfer>();
  transfer->call = std::make_shared<actor::Call>(
      actor::Call{.id = state_.runtime->lock()->context.ids.next<CallId>()});
  transfer->token = token;
  transfer->began = Clock::now();
  transfer->timeout = std::min<Duration>(timeout, std::chrono::years(10));
  transfer->requests_left = batches.size() + 1;
  std::set<std::pair<int, std::uintptr_t>> streams;
  for (const Copy& copy : copies) {
    const auto& gpu = copy.local.gpu;
    if (gpu && streams.emplace(gpu->index, gpu->stream).second) transfer->fences.emplace_back(*gpu);
  }
  for (Batch& batch : batches) {
    try {
      enqueue(batch.owner, {transfer, std::move(batch.work)});
    } catch (const Error& error) {
      finish(*transfer, {}, error.what());
    }
  }
  finish(*transfer, {}, {});
  return {state_.runtime, transfer->call};
}

void Service::enqueue(const ProcId& owner, QueuedWork queued) {
  static const std::size_t connections_max =
      std::clamp<std::size_t>(std::thread::hardware_concurrency(), 2, kConnectionsMax);
  const std::scoped_lock lock(mutex_);
  state_.require_open();
  Queue& queue = queues_[owner];
  if (!queue.route_state) {
    const auto* known = route_state_.find(owner);
    queue.route_state = known != nullptr ? *known : std::make_shared<TransferClient::RouteState>();
    if (known == nullptr) route_state_.remember(owner, queue.route_state);
  }
  if (queue.pending.size() >= queue.idle_threads && queue.threads < connections_max) {
    threads_.start("monarch-copy", [this, owner, &queue] { work(owner, queue); });
    ++queue.threads;
    ++queue.idle_threads;
  }
  queue.pending.push_back(std::move(queued));
  queue.filled.notify_one();
}

void Service::work(const ProcId& owner, Queue& queue) {
  TransferClient client(state_, owner, queue.route_state);
  std::unique_lock lock(mutex_);
  for (;;) {
    queue.filled.wait_for(lock, kIdleTimeout,
                          [&] { return state_.closing || !queue.pending.empty(); });
    --queue.idle_threads;
    if (queue.pending.empty()) break;
    const QueuedWork queued = std::move(queue.pending.front());
    queue.pending.pop_front();
    lock.unlock();
    std::optional<TransferStats> route_stats;
    std::string error;
    try {
      route_stats = run(client, queue, queued);
    } catch (const Error& failure) {
      error = Clock::now() >= queued.transfer->deadline() ? queued.transfer->lateness()
                                                          : failure.what();
    }
    lock.lock();
    ++queue.idle_threads;  // before the caller can hear of it, and start another
    lock.unlock();
    finish(*queued.transfer, route_stats, error);
    lock.lock();
  }
  if (--queue.threads == 0) queues_.erase(owner);
}

std::optional<TransferStats> Service::run(TransferClient& client, Queue& queue,
                                          const QueuedWork& queued) {
  const Transfer& transfer = *queued.transfer;
  if (transfer.failed) return {};
  const auto require_unmoved = [&] {
    if (std::ranges::all_of(queued.work.guards, &Guard::holds)) return;
    throw Error(Code::invalid_argument, "the local tensor's storage was resized or moved");
  };
  const Check check = [&] {
    state_.require_open();
    require_unmoved();
    sweep(queue);
    if (Clock::now() >= transfer.deadline()) throw Error(Code::timeout, transfer.lateness());
  };
  check();
  for (const device::Fence& fence : transfer.fences) await(fence, check);
  TransferStats route_stats = client.run(queued.work, transfer.deadline(), check);
  require_unmoved();
  return route_stats;
}

// A work request must time out even while all connections are held up by others, which have longer
// to wait.
void Service::sweep(Queue& queue) {
  const Instant now = Clock::now();
  if (now < queue.next_sweep.load()) return;
  queue.next_sweep = now + kSweepInterval;
  std::vector<std::shared_ptr<Transfer>> late;
  std::unique_lock lock(mutex_);
  std::erase_if(queue.pending, [&](const QueuedWork& queued) {
    if (now < queued.transfer->deadline()) return false;
    late.push_back(queued.transfer);
    return true;
  });
  lock.unlock();
  for (const auto& transfer : late) finish(*transfer, {}, transfer->lateness());
}

void Service::finish(Transfer& transfer, const std::optional<TransferStats>& route_stats,
                     const std::string& error) {
  const std::scoped_lock lock(transfer.mutex);
  if (!error.empty() && !transfer.failed.exchange(true)) transfer.error = error;
  if (route_stats) {
    auto same = std::ranges::find_if(transfer.stats, [&](const TransferStats& other) {
      return other.route == route_stats->route && other.writes == route_stats->writes &&
             other.path == route_stats->path;
    });
    if (same != transfer.stats.end()) {
      same->bytes += route_stats->bytes;
    } else {
      same = transfer.stats.insert(same, *route_stats);
    }
    same->time = Clock::now() - transfer.began;
  }
  if (--transfer.requests_left != 0) return;
  for (const TransferStats& each : transfer.stats) {
    telemetry::record(telemetry::Event{.began = transfer.began,
                                       .took = each.time,
                                       .other = each.bytes,
                                       .activity = telemetry::Activity::transfer,
                                       .failed = transfer.failed}
                          .named(each.writes ? "write" : "read"));
  }
  state_.completions.release(transfer.token, transfer.stats);
  const auto node = state_.runtime->lock();
  transfer.call->replies.push_back(
      {0, transfer.failed ? Status::raised : Status::value, Buffer::copy_of(transfer.error)});
  transfer.call->done = true;
  node->context.environment.notify(signal_of(transfer.call->id));
}

}  // namespace monarch::rdma
