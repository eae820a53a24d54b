#include "monarch/rdma/transfer_client.h"

#include <sys/uio.h>

#include <future>

#include "monarch/io/addresses.h"

namespace monarch::rdma {
namespace {

using namespace std::chrono_literals;

constexpr Duration kCheckInterval = 50ms;
// After it, the owner counts as one that cannot be dialled, or UCX as broken.
constexpr Duration kSetUpTimeout = 5s;
// The owner stops writing this long before the deadline, which allows for clocks that drift.
constexpr Duration kDeadlineMargin = 100ms;
// What is copied directly between two looks at the clock.
constexpr std::size_t kStepBytes = 8U << 20U;

// The owner has said no, or has died. Any other `Error` may be the link's.
struct Refusal : Error {
  template <class... Parts>
  explicit Refusal(const Parts&... parts) : Error(Code::unreachable, parts...) {}
};

template <class Action>
bool all_steps(const Load& load, std::size_t step_bytes, Action action) {
  for (std::size_t i = 0; i < load.local.size(); ++i) {
    const device::Span& local = load.local[i];
    for (std::size_t at = 0; at < local.size; at += step_bytes) {
      if (!action(i, at, local.part(at, std::min(step_bytes, local.size - at)))) return false;
    }
  }
  return true;
}

void copy(bool writes, const device::Span& local, const device::Span& remote) {
  writes ? device::copy(remote, local) : device::copy(local, remote);
}

}  // namespace

Ticket send_errand(const std::shared_ptr<Runtime>& runtime, const ProcId& owner,
                   const Errand& errand) {
  const Message message{.body = runtime->body_of(encode(errand))};
  const auto audience =
      Audience::all(std::make_shared<Members>(Members::only({owner, kRdmaInbox})));
  return {runtime, runtime->lock()->outbox.call(audience, message)};
}

Passage Mover::move(const Load& load, Instant deadline, const Check& check) {
  deadline_ = deadline;
  check_ = check;
  Passage passage{.writes = load.writes};
  for (const Range& range : load.ranges) passage.bytes += range.size;
  if (owner_ == site_.runtime->self()) return copy_within(load), passage;
  // A second try, on a new link, either succeeds or finds out why the first one's closed.
  for (bool last = false, has_begun = false;; last = true) {
    try {
      passage.route = move_once(load, has_begun);
      passage.way = way_;
      return passage;
    } catch (const Refusal&) {
      throw;
    } catch (const Error& error) {
      link_.reset();
      if (Clock::now() > deadline - 2 * kDeadlineMargin) std::this_thread::sleep_until(deadline);
      check();
      if (last || error.code() == Code::timeout) {
        throw Error(Code::unreachable, "the link to the owner broke: ", error.what());
      }
    }
  }
}

// All at once, since the two may overlap.
void Mover::copy_within(const Load& load) {
  for (std::size_t i = 0; i < load.ranges.size(); ++i) {
    const Registry::Pin pin = site_.registry.pin(load.ranges[i], load.writes);
    if (pin.memory().gpu) await(device::Fence(*pin.memory().gpu), check_);
    check_();
    copy(load.writes, load.local[i], pin.memory());
    pin.check();
  }
}

Route Mover::move_once(const Load& load, bool& has_begun) {
  if (!link_ && !lore_->needs_relay) connect();
  if (!link_) return relay(load);
  const bool on_gpu = load.local[0].gpu.has_value();
  const bool direct =
      is_near_ && !link_->ucx && on_gpu == load.remote_on_gpu && (on_gpu || may_read_process_);
  const Grant grant = request(Ask{load.ranges, load.writes, direct});
  // Bytes of the first try could still land after those of the second, and after later writes.
  if (has_begun && load.writes)
    throw Error(Code::unreachable, "it closed in the middle of a write");
  Route route = link_->ucx ? Route::ucx : (is_near_ ? Route::shared_memory : Route::tls);
  const Move move{route, owners_deadline(grant.clock)};
  if (direct && copy_directly(load, grant.places)) {
    route = on_gpu ? Route::gpu_ipc : Route::process_vm;
    request(Move{route, move.deadline});
    return route;
  }
  has_begun = true;
  link_->say(Turn(move), check_);
  for (const device::Span& local : load.local) {
    check_();
    load.writes ? link_->send(local, route == Route::ucx, check_)
                : link_->receive(local, route == Route::ucx, check_);
  }
  hear_grant();
  return route;
}

// The owner read its clock before now, so this is never later than the deadline here.
Duration Mover::owners_deadline(Duration clock) const {
  if (clock < Duration(0) || clock > std::chrono::years(100))
    throw Error(Code::protocol, "the owner's clock is absurd");
  return clock + (deadline_ - Clock::now()) - kDeadlineMargin;
}

Grant Mover::request(const Turn& turn) {
  link_->say(turn, check_);
  return hear_grant();
}

Grant Mover::hear_grant() {
  auto grant = link_->hear<Grant>(check_);
  if (!grant.refusal.empty()) throw Refusal(grant.refusal);
  return grant;
}

// False if the system does not allow it.
bool Mover::copy_directly(const Load& load, const std::vector<Place>& places) {
  if (places.size() != load.local.size())
    throw Error(Code::protocol, "the owner gave too few places");
  if (load.remote_on_gpu) {
    std::vector<std::shared_ptr<char>> borrowed;
    for (std::size_t i = 0; i < places.size(); ++i) {
      const device::Span& local = load.local[i];
      if (!borrowed.emplace_back(device::borrow(*local.gpu, places[i].shared, local.size)))
        return false;
    }
    return all_steps(load, kStepBytes,
                     [&](std::size_t i, std::size_t at, const device::Span& local) {
                       check_();
                       copy(load.writes, local, {borrowed[i].get() + at, local.size, local.gpu});
                       return true;
                     });
  }
  const int pid = link_->peer_pid();
  return all_steps(load, kStepBytes, [&](std::size_t i, std::size_t at, const device::Span& local) {
    // While its socket is open, the pid is still the owner's.
    if (load.writes) link_->require_open();
    check_();
    const iovec here{local.data, local.size};
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is an address in another process
    const iovec there{reinterpret_cast<void*>(places[i].address + at), local.size};
    const ssize_t size =
        (load.writes ? process_vm_writev : process_vm_readv)(pid, &here, 1, &there, 1, 0);
    if (size < 0 && errno != EFAULT) may_read_process_ = false;
    return size == static_cast<ssize_t>(local.size);
  });
}

Route Mover::relay(const Load& load) {
  if (!site_.settings().allows_fallback) {
    throw Refusal("the owner cannot be dialled, and rdma_allow_tcp_fallback is off");
  }
  way_.clear();
  const Duration deadline = owners_deadline(locate().clock);
  all_steps(load, kRelayBytesMax, [&](std::size_t i, std::size_t at, const device::Span& local) {
    Relay errand{
        {load.ranges[i].id, load.ranges[i].offset + at, local.size}, load.writes, deadline, {}};
    errand.bytes.resize(load.writes ? local.size : 0);
    if (load.writes) device::copy({errand.bytes.data(), local.size, {}}, local);
    const Buffer answer = run_errand(errand);
    if (answer.size() != (load.writes ? 0 : local.size))
      throw Refusal("the owner sent another size");
    check_();
    if (!load.writes) device::copy(local, {answer.data(), local.size, {}});
    return true;
  });
  return Route::relay;
}

Buffer Mover::run_errand(const Errand& errand) {
  const Ticket ticket = send_errand(site_.runtime, owner_, errand);
  try {
    while (!ticket.wait({std::min(deadline_, Clock::now() + kCheckInterval)})) check_();
  } catch (const Error&) {
    ticket.cancel();
    throw;
  }
  if (const Failure* failure = ticket.failure())
    throw Refusal("the owner is gone: ", failure->report);
  const Reply reply = ticket.reply();
  if (reply.status != Status::value) throw Refusal(reply.body.view());
  return reply.body;
}

Location Mover::locate() {
  const Settings settings = site_.settings();
  const std::string own =
      settings.data_address.empty() ? settings.host_address : find_address(settings.data_address);
  return decode<Location>(run_errand(Locate{own}).view());
}

// Leaves no link if the relay is to be used.
void Mover::connect() {
  const Settings settings = site_.settings();
  const Location location = locate();
  std::string trouble;
  std::unique_ptr<bulk::Pipe> pipe = dial(location, settings, trouble);
  if (!pipe) {
    locate();  // the owner may have died since
    if (is_near_ || lore_->was_dialled)
      throw Error(Code::unreachable, "cannot dial ", location.address, ": ", trouble);
    lore_->needs_relay = true;
    if (!settings.allows_fallback) return;
    return site_.journal.notice(
        Route::relay, text("cannot dial a buffer's owner at ", location.address, " (", trouble,
                           "), so transfers fall back to the slower links that carry messages"));
  }
  lore_->was_dialled = true;
  link_.emplace(std::move(pipe));
  way_ = is_near_ ? "" : location.address;
  if (is_near_ && settings.ucx != UcxLink::Fabrics::any) return;
  trouble = "one of the two hosts has no RDMA device in use";
  if (settings.ucx && location.has_ucx && !lore_->lacks_ucx) {
    try {
      return pair(*settings.ucx);
    } catch (const Error& error) {
      link_.reset();
      check_();
      locate();
      trouble = text("UCX failed: ", error.what());
    }
  }
  if (!settings.allows_fallback) {
    link_.reset();
    throw Refusal(trouble, ", and rdma_allow_tcp_fallback is off");
  }
  if (settings.ucx)
    site_.journal.notice(Route::tls, trouble + ", so transfers fall back to TLS over TCP");
  lore_->lacks_ucx = settings.ucx.has_value();
  if (!link_) connect();
}

std::unique_ptr<bulk::Pipe> Mover::dial(const Location& location, const Settings& settings,
                                        std::string& trouble) {
  trouble = "that is the loopback of another machine";
  if (!location.machine.empty() && location.machine != machine_identity()) return nullptr;
  using Result = std::pair<std::unique_ptr<bulk::Pipe>, std::string>;
  const auto promise = std::make_shared<std::promise<Result>>();
  std::future<Result> result = promise->get_future();
  const std::string source =
      settings.data_address.empty() || is_near_ ? "" : find_address(settings.data_address);
  const bool is_known = is_near_ || lore_->was_dialled;
  site_.station->dial(location.address, {}, {settings.key, source, settings.liveness_timeout},
                      is_known ? std::max(kSetUpTimeout, settings.liveness_timeout) : kSetUpTimeout,
                      [promise](auto pipe, const std::string& reason) {
                        promise->set_value({std::move(pipe), reason});
                      });
  while (result.wait_for(kCheckInterval) != std::future_status::ready) check_();
  Result dialled = result.get();
  trouble = dialled.second;
  return std::move(dialled.first);
}

void Mover::pair(UcxLink::Fabrics fabrics) {
  UcxLink& ucx = link_->ucx.emplace(fabrics);
  ucx.connect(request(Pair{ucx.address()}).ucx_address);
  char greeting = 0;
  // Another link's failure does not cancel this: UCX 1.13 can abort either process if a link ends
  // in the middle of its set-up.
  const Instant limit = std::min(deadline_, Clock::now() + kSetUpTimeout);
  link_->send({&greeting, 1, {}}, true, [limit] {
    if (Clock::now() > limit) throw Error(Code::timeout, "nothing gets through");
  });
  way_ += (way_.empty() ? "" : ", ") + ucx.transports();
}

}  // namespace monarch::rdma
