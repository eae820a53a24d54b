#include "monarch/rdma/ucx.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <set>
#include <sstream>
#include <string_view>
#include <thread>
#include <utility>

#include "monarch/base/check.h"
#include "monarch/base/error.h"
#include "monarch/base/time.h"
#include "monarch/rdma/ucx_abi.h"

namespace monarch::rdma {
namespace {

using ucp::Status;

constexpr std::chrono::milliseconds kUcxCheckInterval{20};
constexpr std::chrono::microseconds kSpin{20};
constexpr std::chrono::milliseconds kIdle{2};
constexpr std::chrono::microseconds kNap{200};
constexpr std::chrono::milliseconds kCloseTimeout{200};

// UCX takes signals as it is loaded, unless the environment says otherwise, and that cannot be
// changed safely while other threads run. So they are taken back.
io::Library load_without_signal_handlers() {
  std::array<struct sigaction, NSIG> before{};
  for (int signal = 1; signal < NSIG; ++signal) sigaction(signal, nullptr, &before[signal]);
  stack_t stack{};
  sigaltstack(nullptr, &stack);
  const io::Library library("libucp.so.0");
  sigaltstack(&stack, nullptr);
  for (int signal = 1; signal < NSIG; ++signal) {
    struct sigaction now{};
    Dl_info owner{};
    if (sigaction(signal, nullptr, &now) == 0 &&
        dladdr(reinterpret_cast<void*>(now.sa_handler), &owner) != 0 &&
        std::string_view(owner.dli_fname).find("libucs") != std::string_view::npos) {
      sigaction(signal, &before[signal], nullptr);
    }
  }
  return library;
}

/// Runs `make` now, and keeps what it returns or throws.
template <class Make>
auto outcome_of(Make make) {
  std::packaged_task<decltype(make())()> task(make);
  task();
  return task.get_future().share();
}

// These outcomes are never destroyed, because links may be at work while the process exits.
const ucp::Functions& ucx() {
  static const auto* const loaded =
      new auto(outcome_of([] { return ucp::Functions{load_without_signal_handlers()}; }));
  return loaded->get();
}

void require(Status status, const char* action, Code code = Code::system) {
  if (status == Status::ok) return;
  throw Error(code, "UCX cannot ", action, ": ", ucx().ucs_status_string(status));
}

// UCX 1.13 tells of its transports only in print.
template <class Handle>
std::string printed(void (*print)(Handle*, std::FILE*), Handle* handle) {
  char* data = nullptr;
  std::size_t size = 0;
  std::FILE* stream = open_memstream(&data, &size);
  if (stream == nullptr) throw std::bad_alloc();
  print(handle, stream);
  std::fclose(stream);
  const std::unique_ptr<char, void (*)(void*)> owner(data, std::free);
  return {data, size};
}

/// An empty `transports` leaves them to the user's configuration.
ucp::Context* open_context(const std::string& transports) {
  ucp::Config* config = nullptr;
  require(ucx().ucp_config_read(nullptr, nullptr, &config), "read its configuration");
  const std::unique_ptr<ucp::Config, void (*)(ucp::Config*)> owner(config,
                                                                   ucx().ucp_config_release);
  const auto set = [&](const char* name, const char* value) {
    require(ucx().ucp_config_modify(config, name, value), "be configured");
  };
  if (!transports.empty()) set("TLS", transports.c_str());
  // The receiver reads, so a process writes only its own memory.
  if (std::getenv("UCX_RNDV_SCHEME") == nullptr) set("RNDV_SCHEME", "get_zcopy");
  // Links would otherwise spin while one of them registers memory.
  if (std::getenv("UCX_USE_MT_MUTEX") == nullptr) set("USE_MT_MUTEX", "y");

  using Params = ucp::ContextParams;
  const Params params{.field_mask = Params::kFeatures | Params::kWorkersShared,
                      .features = Params::kFeatureTag | Params::kFeatureWakeup,
                      .mt_workers_shared = 1};
  ucp::Context* context = nullptr;
  require(ucx().ucp_init_version(ucp::kMajor, ucp::kMinor, &params, config, &context), "start");
  return context;
}

// Only workers listen, so it is harmless to ask a context what the user's configuration allows.
ucp::Context* open_rdma_context() {
  ucp::Context* everything = open_context("");
  const std::string report = printed(ucx().ucp_context_print_info, everything);
  ucx().ucp_cleanup(everything);
  const std::string transports = ucp::rdma_transports(report);
  if (transports.empty()) {
    throw Error(Code::system,
                "UCX finds no usable RDMA device: see `ucx_info -d`, UCX_NET_DEVICES and UCX_TLS");
  }
  return open_context(transports);
}

// Links share a context, and with it the open devices and the registered memory.
ucp::Context* shared_context(UcxLink::Fabrics fabrics) {
  if (fabrics == UcxLink::Fabrics::rdma) {
    static const auto* const rdma = new auto(outcome_of(open_rdma_context));
    return rdma->get();
  }
  static const auto* const any = new auto(outcome_of([] { return open_context(""); }));
  return any->get();
}

ucp::MemoryType memory_type(const device::Span& memory) {
  if (!memory.gpu) return ucp::MemoryType::host;
  return memory.gpu->vendor == device::Vendor::cuda ? ucp::MemoryType::cuda : ucp::MemoryType::rocm;
}

bool is_request(void* result) {
  return result != nullptr &&
         reinterpret_cast<std::uintptr_t>(result) < static_cast<std::uintptr_t>(Status::last);
}

Status status_of(void* result) {
  if (is_request(result)) return ucx().ucp_request_check_status(result);
  return static_cast<Status>(reinterpret_cast<std::intptr_t>(result));
}

// A transfer is these three messages. UCX's own completion says only that the sender may reuse its
// memory, so `received` says that everything has arrived. `sent` carries the size, and says that
// the sender had not yet given up its memory when it was read.
enum class Tag : std::uint8_t { data, sent, received };
constexpr std::uint64_t kWholeTag = ~std::uint64_t{0};

}  // namespace

std::string ucp::rdma_transports(const std::string& report) {
  std::set<std::string> kept;
  bool has_rdma = false;
  std::istringstream words(report);
  // Such as "resource 1  :  md 0  dev 0  flags a- ud_verbs/mlx5_0:1", where "a" is for set-up only.
  for (std::string word, flags, resource; words >> word;) {
    if (word != "flags" || !(words >> flags >> resource)) continue;
    const std::string name = resource.substr(0, resource.find('/'));
    const bool auxiliary = flags.starts_with('a');
    const bool rdma = name == "srd" || name.starts_with("rc_") || name.starts_with("dc_") ||
                      name.starts_with("ud_");
    if (rdma || name.ends_with("_copy")) kept.insert(auxiliary ? name + ":aux" : name);
    has_rdma |= rdma && !auxiliary;
  }
  std::string list;
  for (const std::string& name : kept) list += (list.empty() ? "" : ",") + name;
  return has_rdma ? list : "";
}

bool has_rdma_device() {
  const char* root = std::getenv("SYSFS_PATH");
  std::error_code ignored;
  const std::filesystem::directory_iterator devices(text(root ? root : "/sys", "/class/infiniband"),
                                                    ignored);
  return devices != std::filesystem::directory_iterator();
}

class UcxLink::State {
 public:
  explicit State(ucp::Context* context) {
    ucp::ContextAttributes attributes{.field_mask = ucp::ContextAttributes::kMemoryTypes};
    require(ucx().ucp_context_query(context, &attributes), "list its memory types");
    memory_types_ = attributes.memory_types;

    // A half-received message cannot be cancelled. It ends with the worker, which is no leak.
    using Params = ucp::WorkerParams;
    const Params params{.field_mask = Params::kThreadMode | Params::kFlags,
                        .thread_mode = ucp::ThreadMode::serialized,
                        .flags = Params::kIgnoreRequestLeak};
    ucp::Worker* worker = nullptr;
    require(ucx().ucp_worker_create(context, &params, &worker), "create a worker");
    worker_.reset(worker);
    require(ucx().ucp_worker_get_efd(worker, &events_), "wait for events");
  }
  ~State() { close(); }

  std::string address() const {
    MONARCH_CHECK(worker_);
    ucp::Address* address = nullptr;
    std::size_t size = 0;
    require(ucx().ucp_worker_get_address(worker_.get(), &address, &size), "name its worker");
    std::string bytes(reinterpret_cast<const char*>(address), size);
    ucx().ucp_worker_release_address(worker_.get(), address);
    return bytes;
  }

  void connect(const std::string& address) {
    MONARCH_CHECK(worker_ && !endpoint_);
    if (address.empty()) throw Error(Code::protocol, "the peer's UCX address is empty");
    const auto on_failure = [](void* failure, ucp::Endpoint*, Status status) {
      *static_cast<Status*>(failure) = status;
    };
    using Params = ucp::EndpointParams;
    const Params params{.field_mask = Params::kAddress | Params::kErrorMode | Params::kErrorHandler,
                        .address = reinterpret_cast<const ucp::Address*>(address.data()),
                        .err_mode = ucp::ErrorMode::peer,
                        .err_handler = {on_failure, &failure_}};
    ucp::Endpoint* endpoint = nullptr;
    require(ucx().ucp_ep_create(worker_.get(), &params, &endpoint), "reach the peer",
            Code::unreachable);
    endpoint_ = endpoint;
  }

  std::string transports() const {
    MONARCH_CHECK(endpoint_);
    std::istringstream words(printed(ucx().ucp_ep_print_info, endpoint_));
    std::set<std::string> seen;
    std::string list;
    // Such as "send queue[0]:  2:rc_mlx5/mlx5_0:1.0 md[1]", with the resource's number and the
    // path's.
    for (std::string word, lane; words >> word;) {
      if (!word.starts_with("lane[") || !(words >> lane)) continue;
      const std::size_t start = lane.find(':') + 1;
      lane = lane.substr(start, lane.rfind('.') - start);
      if (seen.insert(lane).second) list += (list.empty() ? "" : ", ") + lane;
    }
    return list;
  }

  bool takes(const device::Span& memory) const {
    return !memory.gpu || (memory_types_ >> static_cast<unsigned>(memory_type(memory)) & 1) != 0;
  }

  void send(const device::Span& from, const Check& check) {
    transfer(from, [&] {
      size_ = from.size;
      send_message(Tag::data, from, check);
      send_message(Tag::sent, size_span(), check);
      receive_message(Tag::received, {}, check);
    });
  }

  void receive(const device::Span& to, const Check& check) {
    transfer(to, [&] {
      receive_message(Tag::data, to, check);
      receive_message(Tag::sent, size_span(), check);
      if (size_ != to.size) {
        throw Error(Code::protocol, "the peer sent ", size_, " bytes over UCX, not ", to.size);
      }
      send_message(Tag::received, {}, check);
    });
  }

 private:
  device::Span size_span() { return {reinterpret_cast<char*>(&size_), sizeof size_}; }

  static ucp::RequestParams params_for(const device::Span& memory) {
    return {.op_attr_mask = ucp::RequestParams::kMemoryType, .memory_type = memory_type(memory)};
  }

  template <class Steps>
  void transfer(const device::Span& memory, Steps steps) {
    MONARCH_CHECK(endpoint_);
    try {
      if (!takes(memory)) throw Error(Code::invalid_argument, "this UCX cannot use GPU memory");
      next_check_ = Clock::now() + kUcxCheckInterval;
      steps();
    } catch (...) {
      close();
      throw;
    }
  }

  void send_message(Tag tag, const device::Span& from, const Check& check) {
    const ucp::RequestParams params = params_for(from);
    request_ = ucx().ucp_tag_send_nbx(endpoint_, from.data, from.size,
                                      static_cast<std::uint64_t>(tag), &params);
    require(await(check), "send", Code::unreachable);
  }

  void receive_message(Tag tag, const device::Span& to, const Check& check) {
    const ucp::RequestParams params = params_for(to);
    request_ = ucx().ucp_tag_recv_nbx(worker_.get(), to.data, to.size,
                                      static_cast<std::uint64_t>(tag), kWholeTag, &params);
    require(await(check), "receive", Code::unreachable);
  }

  Status await(const Check& check) {
    Instant last_event = Clock::now();
    while (status_of(request_) == Status::in_progress) {
      const Instant now = Clock::now();
      if (now >= next_check_) {
        next_check_ = now + kUcxCheckInterval;
        check();
      }
      if (ucx().ucp_worker_progress(worker_.get()) != 0) {
        last_event = Clock::now();
      } else if (status_of(request_) == Status::in_progress) {
        // A receive belongs to no endpoint, so it does not fail with one.
        if (failure_ != Status::ok) return failure_;
        // While UCX sets up a connection, its descriptor does not let us sleep.
        if (now - last_event > kIdle) std::this_thread::sleep_for(kNap);
        if (now - last_event > kSpin) sleep();
      }
    }
    const Status status = status_of(request_);
    release(std::exchange(request_, nullptr));
    return status;
  }

  void sleep() {
    const Status status = ucx().ucp_worker_arm(worker_.get());
    if (status == Status::busy) return std::this_thread::yield();
    require(status, "wait for events");
    pollfd events{.fd = events_, .events = POLLIN};
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(next_check_ - Clock::now());
    poll(&events, 1, std::max<int>(left.count(), 0));
  }

  static void release(void* result) {
    if (is_request(result)) ucx().ucp_request_free(result);
  }

  // Only the end of the worker, with its queues and sockets, is sure to stop every access to the
  // caller's memory. What comes before it lets UCX release its registrations.
  void close() {
    if (endpoint_ != nullptr) {
      if (is_request(request_)) ucx().ucp_request_cancel(worker_.get(), request_);
      const ucp::RequestParams params{.op_attr_mask = ucp::RequestParams::kFlags,
                                      .flags = ucp::RequestParams::kForceClose};
      void* closing = ucx().ucp_ep_close_nbx(std::exchange(endpoint_, nullptr), &params);
      const Instant deadline = Clock::now() + kCloseTimeout;
      while (Clock::now() < deadline) {
        if (ucx().ucp_worker_progress(worker_.get()) != 0) continue;
        if (status_of(closing) != Status::in_progress && status_of(request_) != Status::in_progress)
          break;
        std::this_thread::sleep_for(kNap);
      }
      release(closing);
      release(std::exchange(request_, nullptr));
      discard_unmatched();
    }
    worker_.reset();
  }

  // UCX warns of each one that is left. The peer cannot be more than a transfer ahead.
  void discard_unmatched() {
    const ucp::RequestParams params = params_for({});
    for (const Tag tag : {Tag::data, Tag::sent, Tag::received}) {
      void* request = ucx().ucp_tag_recv_nbx(worker_.get(), nullptr, 0,
                                             static_cast<std::uint64_t>(tag), kWholeTag, &params);
      if (is_request(request)) ucx().ucp_request_cancel(worker_.get(), request);
      release(request);
    }
  }

  std::unique_ptr<ucp::Worker, void (*)(ucp::Worker*)> worker_{nullptr, ucx().ucp_worker_destroy};
  ucp::Endpoint* endpoint_ = nullptr;
  void* request_ = nullptr;
  int events_ = -1;  // the worker's
  Status failure_ = Status::ok;
  std::uint64_t memory_types_ = 0;
  std::uint64_t size_ = 0;
  Instant next_check_;
};

UcxLink::UcxLink(Fabrics fabrics) : state_(std::make_unique<State>(shared_context(fabrics))) {}
UcxLink::~UcxLink() = default;

std::string UcxLink::address() const { return state_->address(); }
void UcxLink::connect(const std::string& address) { state_->connect(address); }
std::string UcxLink::transports() const { return state_->transports(); }
bool UcxLink::takes(const device::Span& memory) const { return state_->takes(memory); }
void UcxLink::send(const device::Span& from, const Check& check) { state_->send(from, check); }
void UcxLink::receive(const device::Span& to, const Check& check) { state_->receive(to, check); }

}  // namespace monarch::rdma
