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

// This error means that the owner has refused, or has died. Any other `Error` may be the
// connection's.
struct OwnerRefusal : Error {
  template <class... Parts>
  explicit OwnerRefusal(const Parts&... parts) : Error(Code::unreachable, parts...) {}
};

template <class Action>
bool all_steps(const WorkRequest& work, std::size_t step_bytes, Action action) {
  for (std::size_t i = 0; i < work.local.size(); ++i) {
    const device::Span& local = work.local[i];
    for (std::size_t at = 0; at < local.size; at += step_bytes) {
      if (!action(i, at, local.part(at, std::min(step_bytes, local.size - at)))) return false;
    }
  }
  return true;
}

void copy(bool writes, const device::Span& local, const device::Span& remote) {
  if (writes) {
    device::copy(remote, local);
  } else {
    device::copy(local, remote);
  }
}

}  // namespace

Ticket send_to_owner(const std::shared_ptr<Runtime>& runtime, const ProcId& owner,
                     const OwnerRequest& owner_request) {
  const Message message{.body = runtime->body_of(encode(owner_request))};
  const auto recipients =
      actor::Recipients::all(std::make_shared<Members>(Members::only({owner, kRdmaInbox})));
  return {runtime, runtime->lock()->outbox.call(recipients, message)};
}

TransferStats TransferClient::run(const WorkRequest& work, Instant deadline, const Check& check) {
  deadline_ = deadline;
  check_ = check;
  TransferStats route_stats{.writes = work.writes};
  for (const Range& range : work.ranges) route_stats.bytes += range.size;
  if (owner_ == state_.runtime->self()) {
    copy_within(work);
    return route_stats;
  }
  // A second try, on a new connection, either succeeds or finds out why the first one's closed.
  for (bool last = false, has_begun = false;; last = true) {
    try {
      route_stats.route = run_once(work, has_begun);
      route_stats.path = path_;
      return route_stats;
    } catch (const OwnerRefusal&) {
      throw;
    } catch (const Error& error) {
      connection_.reset();
      if (Clock::now() > deadline - 2 * kDeadlineMargin) std::this_thread::sleep_until(deadline);
      check();
      if (last || error.code() == Code::timeout) {
        throw Error(Code::unreachable, "the link to the owner broke: ", error.what());
      }
    }
  }
}

// All at once, since the two may overlap.
void TransferClient::copy_within(const WorkRequest& work) {
  for (std::size_t i = 0; i < work.ranges.size(); ++i) {
    const Registry::Pin pin = state_.registry.pin(work.ranges[i], work.writes);
    if (pin.memory().gpu) await(device::Fence(*pin.memory().gpu), check_);
    check_();
    copy(work.writes, work.local[i], pin.memory());
    pin.check();
  }
}

Route TransferClient::run_once(const WorkRequest& work, bool& has_begun) {
  if (!connection_ && !route_state_->needs_relay) connect();
  if (!connection_) return relay(work);
  const bool on_gpu = work.local[0].gpu.has_value();
  const bool direct = is_near_ && !connection_->ucx && on_gpu == work.remote_on_gpu &&
                      (on_gpu || may_read_process_);
  const Grant grant = request(PinRequest{work.ranges, work.writes, direct});
  // Bytes of the first try could still land after those of the second, and after later writes.
  if (has_begun && work.writes)
    throw Error(Code::unreachable, "it closed in the middle of a write");
  Route route = connection_->ucx ? Route::ucx : (is_near_ ? Route::shared_memory : Route::tls);
  const StartCopy start_copy{route, owners_deadline(grant.clock)};
  if (direct && copy_directly(work, grant.places)) {
    route = on_gpu ? Route::gpu_ipc : Route::process_vm;
    request(StartCopy{route, start_copy.deadline});
    return route;
  }
  has_begun = true;
  connection_->send_message(PipeRequest(start_copy), check_);
  for (const device::Span& local : work.local) {
    check_();
    if (work.writes) {
      connection_->send(local, route == Route::ucx, check_);
    } else {
      connection_->receive(local, route == Route::ucx, check_);
    }
  }
  receive_grant();
  return route;
}

// The owner read its clock before now, so this is never later than the deadline here.
Duration TransferClient::owners_deadline(Duration clock) const {
  if (clock < Duration(0) || clock > std::chrono::years(100))
    throw Error(Code::protocol, "the owner's clock is absurd");
  return clock + (deadline_ - Clock::now()) - kDeadlineMargin;
}

Grant TransferClient::request(const PipeRequest& pipe_request) {
  connection_->send_message(pipe_request, check_);
  return receive_grant();
}

Grant TransferClient::receive_grant() {
  auto grant = connection_->receive_message<Grant>(check_);
  if (!grant.refusal.empty()) throw OwnerRefusal(grant.refusal);
  return grant;
}

// False if the system does not allow it.
bool TransferClient::copy_directly(const WorkRequest& work,
                                   const std::vector<RemoteMemory>& places) {
  if (places.size() != work.local.size())
    throw Error(Code::protocol, "the owner gave too few places");
  if (work.remote_on_gpu) {
    std::vector<std::shared_ptr<char>> borrowed;
    for (std::size_t i = 0; i < places.size(); ++i) {
      const device::Span& local = work.local[i];
      if (!borrowed.emplace_back(device::borrow(*local.gpu, places[i].shared, local.size)))
        return false;
    }
    return all_steps(work, kStepBytes,
                     [&](std::size_t i, std::size_t at, const device::Span& local) {
                       check_();
                       copy(work.writes, local, {borrowed[i].get() + at, local.size, local.gpu});
                       return true;
                     });
  }
  const int pid = connection_->peer_pid();
  return all_steps(work, kStepBytes, [&](std::size_t i, std::size_t at, const device::Span& local) {
    // While its socket is open, the pid is still the owner's.
    if (work.writes) connection_->require_open();
    check_();
    const iovec here{local.data, local.size};
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is an address in another process
    const iovec there{reinterpret_cast<void*>(places[i].address + at), local.size};
    const ssize_t size =
        (work.writes ? process_vm_writev : process_vm_readv)(pid, &here, 1, &there, 1, 0);
    if (size < 0 && errno != EFAULT) may_read_process_ = false;
    return size == static_cast<ssize_t>(local.size);
  });
}

Route TransferClient::relay(const WorkRequest& work) {
  if (!state_.settings().allows_fallback) {
    throw OwnerRefusal("the owner cannot be dialled, and rdma_allow_tcp_fallback is off");
  }
  path_.clear();
  const Duration deadline = owners_deadline(locate().clock);
  all_steps(work, kRelayBytesMax, [&](std::size_t i, std::size_t at, const device::Span& local) {
    RelayedCopy owner_request{
        {work.ranges[i].id, work.ranges[i].offset + at, local.size}, work.writes, deadline, {}};
    owner_request.bytes.resize(work.writes ? local.size : 0);
    if (work.writes) device::copy({owner_request.bytes.data(), local.size, {}}, local);
    const Buffer answer = ask_owner(owner_request);
    if (answer.size() != (work.writes ? 0 : local.size))
      throw OwnerRefusal("the owner sent another size");
    check_();
    if (!work.writes) device::copy(local, {answer.data(), local.size, {}});
    return true;
  });
  return Route::relay;
}

Buffer TransferClient::ask_owner(const OwnerRequest& owner_request) {
  const Ticket ticket = send_to_owner(state_.runtime, owner_, owner_request);
  try {
    while (!ticket.wait({std::min(deadline_, Clock::now() + kCheckInterval)})) check_();
  } catch (const Error&) {
    ticket.cancel();
    throw;
  }
  if (const Failure* failure = ticket.failure())
    throw OwnerRefusal("the owner is gone: ", failure->report);
  const actor::Reply reply = ticket.reply();
  if (reply.status != Status::value) throw OwnerRefusal(reply.body.view());
  return reply.body;
}

Location TransferClient::locate() {
  const Settings settings = state_.settings();
  const std::string own = settings.data_address.empty() ? settings.host_address
                                                        : io::find_address(settings.data_address);
  return decode<Location>(ask_owner(Locate{own}).view());
}

// Leaves no connection if the relay is to be used.
void TransferClient::connect() {
  const Settings settings = state_.settings();
  const Location location = locate();
  std::string trouble;
  std::unique_ptr<bulk::Pipe> pipe = dial(location, settings, trouble);
  if (!pipe) {
    locate();  // the owner may have died since
    if (is_near_ || route_state_->was_dialled)
      throw Error(Code::unreachable, "cannot dial ", location.address, ": ", trouble);
    route_state_->needs_relay = true;
    if (!settings.allows_fallback) return;
    return state_.completions.notice(
        Route::relay, text("cannot dial a buffer's owner at ", location.address, " (", trouble,
                           "), so transfers fall back to the slower links that carry messages"));
  }
  route_state_->was_dialled = true;
  connection_.emplace(std::move(pipe));
  path_ = is_near_ ? "" : location.address;
  if (is_near_ && settings.ucx != UcxLink::Fabrics::any) return;
  trouble = "one of the two hosts has no RDMA device in use";
  if (settings.ucx && location.has_ucx && !route_state_->lacks_ucx) {
    try {
      return pair(*settings.ucx);
    } catch (const Error& error) {
      connection_.reset();
      check_();
      locate();
      trouble = text("UCX failed: ", error.what());
    }
  }
  if (!settings.allows_fallback) {
    connection_.reset();
    throw OwnerRefusal(trouble, ", and rdma_allow_tcp_fallback is off");
  }
  if (settings.ucx)
    state_.completions.notice(Route::tls, trouble + ", so transfers fall back to TLS over TCP");
  route_state_->lacks_ucx = settings.ucx.has_value();
  if (!connection_) connect();
}

std::unique_ptr<bulk::Pipe> TransferClient::dial(const Location& location, const Settings& settings,
                                                 std::string& trouble) {
  trouble = "that is the loopback of another machine";
  if (!location.machine.empty() && location.machine != io::machine_identity()) return nullptr;
  using Result = std::pair<std::unique_ptr<bulk::Pipe>, std::string>;
  const auto promise = std::make_shared<std::promise<Result>>();
  std::future<Result> result = promise->get_future();
  const std::string source =
      settings.data_address.empty() || is_near_ ? "" : io::find_address(settings.data_address);
  const bool is_known = is_near_ || route_state_->was_dialled;
  state_.connector->dial(
      location.address, {}, {settings.key, source, settings.liveness_timeout},
      is_known ? std::max(kSetUpTimeout, settings.liveness_timeout) : kSetUpTimeout,
      [promise](auto pipe, const std::string& reason) {
        promise->set_value({std::move(pipe), reason});
      });
  while (result.wait_for(kCheckInterval) != std::future_status::ready) check_();
  Result dialled = result.get();
  trouble = dialled.second;
  return std::move(dialled.first);
}

void TransferClient::pair(UcxLink::Fabrics fabrics) {
  UcxLink& ucx = connection_->ucx.emplace(fabrics);
  ucx.connect(request(UcxPairing{ucx.address()}).ucx_address);
  char greeting = 0;
  // Another connection's failure does not cancel this: UCX 1.13 can abort either process if a
  // connection ends in the middle of its set-up.
  const Instant limit = std::min(deadline_, Clock::now() + kSetUpTimeout);
  connection_->send({&greeting, 1, {}}, true, [limit] {
    if (Clock::now() > limit) throw Error(Code::timeout, "nothing gets through");
  });
  path_ += (path_.empty() ? "" : ", ") + ucx.transports();
}

}  // namespace monarch::rdma
