#include "monarch/rdma/ucx.h"

#include <gtest/gtest.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <thread>
#include <vector>

#include "monarch/base/time.h"
#include "monarch/io/fd.h"
#include "monarch/io/process.h"
#include "monarch/rdma/ucx_abi.h"

// LeakSanitizer guesses the bounds of a library's thread-local storage, and crashes on UCX's.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): ASan's name
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "intercept_tls_get_addr=0";
}

namespace monarch::rdma {
namespace {

using namespace std::chrono_literals;
using Fabrics = UcxLink::Fabrics;

// UCX's name for each type of ours.
template <class T>
struct Real {
  using type = T;
};
template <class T>
using RealType = typename Real<T>::type;
template <class T>
struct Real<T*> {
  using type = RealType<T>*;
};
template <class T>
struct Real<const T> {
  using type = const RealType<T>;
};
template <class Result, class... Arguments>
struct Real<Result(Arguments...)> {
  using type = RealType<Result>(RealType<Arguments>...);
};

#define OPAQUE(ours, real) \
  template <>              \
  struct Real<ucp::ours> { \
    using type = real;     \
  }
#define TYPE(ours, real) \
  OPAQUE(ours, real);    \
  static_assert(sizeof(ucp::ours) == sizeof(real))
// Later versions append fields.
#define STRUCT(ours, real) \
  OPAQUE(ours, real);      \
  static_assert(UCP_API_MINOR > ucp::kMinor || sizeof(ucp::ours) == sizeof(real))
#define FIELD(ours, name)                                                 \
  static_assert(                                                          \
      offsetof(ucp::ours, name) == offsetof(RealType<ucp::ours>, name) && \
      std::is_same_v<RealType<decltype(ucp::ours::name)>, decltype(RealType<ucp::ours>::name)>)
#define VALUE(ours, real) static_assert(static_cast<std::int64_t>(ucp::ours) == (real))
#define FUNCTION(name, ...) \
  static_assert(std::is_same_v<RealType<decltype(ucp::Functions::name)>, decltype(&(name))>);

OPAQUE(Config, ucp_config_t);
OPAQUE(Context, ucp_context);
OPAQUE(Worker, ucp_worker);
OPAQUE(Address, ucp_address_t);
OPAQUE(Endpoint, ucp_ep);
TYPE(Status, ucs_status_t);
TYPE(ThreadMode, ucs_thread_mode_t);
TYPE(ErrorMode, ucp_err_handling_mode_t);
TYPE(MemoryType, ucs_memory_type_t);
TYPE(ErrorHandler, ucp_err_handler_t);
STRUCT(ContextParams, ucp_params_t);
STRUCT(ContextAttributes, ucp_context_attr_t);
STRUCT(WorkerParams, ucp_worker_params_t);
STRUCT(EndpointParams, ucp_ep_params_t);
STRUCT(RequestParams, ucp_request_param_t);
FIELD(ContextParams, field_mask);
FIELD(ContextParams, features);
FIELD(ContextParams, mt_workers_shared);
FIELD(ContextAttributes, field_mask);
FIELD(ContextAttributes, memory_types);
FIELD(WorkerParams, field_mask);
FIELD(WorkerParams, thread_mode);
FIELD(WorkerParams, flags);
FIELD(ErrorHandler, cb);
FIELD(ErrorHandler, arg);
FIELD(EndpointParams, field_mask);
FIELD(EndpointParams, address);
FIELD(EndpointParams, err_mode);
FIELD(EndpointParams, err_handler);
FIELD(RequestParams, op_attr_mask);
FIELD(RequestParams, flags);
FIELD(RequestParams, memory_type);
VALUE(kMajor, UCP_API_MAJOR);
VALUE(Status::ok, UCS_OK);
VALUE(Status::in_progress, UCS_INPROGRESS);
VALUE(Status::busy, UCS_ERR_BUSY);
VALUE(Status::last, UCS_ERR_LAST);
VALUE(ThreadMode::serialized, UCS_THREAD_MODE_SERIALIZED);
VALUE(ErrorMode::peer, UCP_ERR_HANDLING_MODE_PEER);
VALUE(MemoryType::host, UCS_MEMORY_TYPE_HOST);
VALUE(MemoryType::cuda, UCS_MEMORY_TYPE_CUDA);
VALUE(MemoryType::rocm, UCS_MEMORY_TYPE_ROCM);
VALUE(ContextParams::kFeatures, UCP_PARAM_FIELD_FEATURES);
VALUE(ContextParams::kWorkersShared, UCP_PARAM_FIELD_MT_WORKERS_SHARED);
VALUE(ContextParams::kFeatureTag, UCP_FEATURE_TAG);
VALUE(ContextParams::kFeatureWakeup, UCP_FEATURE_WAKEUP);
VALUE(ContextAttributes::kMemoryTypes, UCP_ATTR_FIELD_MEMORY_TYPES);
VALUE(WorkerParams::kThreadMode, UCP_WORKER_PARAM_FIELD_THREAD_MODE);
VALUE(WorkerParams::kFlags, UCP_WORKER_PARAM_FIELD_FLAGS);
VALUE(WorkerParams::kIgnoreRequestLeak, UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK);
VALUE(EndpointParams::kAddress, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
VALUE(EndpointParams::kErrorMode, UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE);
VALUE(EndpointParams::kErrorHandler, UCP_EP_PARAM_FIELD_ERR_HANDLER);
VALUE(RequestParams::kFlags, UCP_OP_ATTR_FIELD_FLAGS);
VALUE(RequestParams::kMemoryType, UCP_OP_ATTR_FIELD_MEMORY_TYPE);
VALUE(RequestParams::kForceClose, UCP_EP_CLOSE_FLAG_FORCE);
MONARCH_UCX_FUNCTIONS(FUNCTION)

constexpr std::size_t kPiece = 16 << 20;

void tell(const io::Fd& socket, const std::string& message = "!") {
  or_throw(::send(socket.get(), message.data(), message.size(), MSG_NOSIGNAL), "tell");
}

bool is_readable(const io::Fd& socket, std::chrono::milliseconds timeout) {
  pollfd wanted{.fd = socket.get(), .events = POLLIN};
  return poll(&wanted, 1, timeout.count()) == 1;
}

std::string hear(const io::Fd& socket) {
  if (!is_readable(socket, 20s)) throw Error(Code::timeout, "heard nothing");
  std::string message(1 << 16, 0);
  message.resize(or_throw(recv(socket.get(), message.data(), message.size(), 0), "hear"));
  return message;
}

struct Route {
  const char* name;
  const char* transports;
};
void PrintTo(const Route& route, std::ostream* out) { *out << route.name; }

constexpr Route kTcp{"Tcp", "tcp"};
constexpr Route kCma{"Cma", "tcp,cma"};

void set_variable(const char* name, const std::string& value) {
  setenv(name, value.c_str(), 1);  // NOLINT(concurrency-mt-unsafe): a child has one thread yet
}

/// UCX is loaded and configured once in a process, so each end is a child. It must print nothing.
class Child {
 public:
  Child(const Route& route, const std::function<void(const io::Fd& parent)>& body) {
    int ends[2];
    or_throw(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), "make sockets");
    socket = io::Fd(ends[0]);
    const io::Fd parent(ends[1]);
    std::fflush(nullptr);
    pid = or_throw(fork(), "fork");
    if (pid != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_PTRACER, getppid());  // or Yama forbids CMA between siblings
    for (const int stream : {1, 2}) dup2(output_.get(), stream);
    set_variable("UCX_NET_DEVICES", "lo");
    set_variable("UCX_TLS", route.transports);
    if (route.name == kCma.name) set_variable("UCX_CMA_MEMORY_INVALIDATE", "y");
#ifdef __SANITIZE_THREAD__
    set_variable("UCX_MEM_EVENTS",
                 "n");  // its hooks run in an ending thread, after TSan has left it
#endif
    EXPECT_NO_THROW(body(parent));
    std::exit(0);  // NOLINT(concurrency-mt-unsafe): UCX must survive an ordinary exit
  }
  ~Child() {
    if (pid != 0) {
      kill(pid, SIGKILL);
      io::reap(pid);
    }
    std::string output(1 << 16, 0);
    output.resize(pread(output_.get(), output.data(), output.size(), 0));
    EXPECT_TRUE(output.empty()) << output;
  }

  void expect_success() {
    int status = -1;
    waitpid(std::exchange(pid, 0), &status, 0);
    EXPECT_EQ(status, 0);
  }

  pid_t pid = 0;
  io::Fd socket;

 private:
  io::Fd output_{memfd_create("output", MFD_CLOEXEC)};
};

using End = std::function<void(UcxLink&, const io::Fd& parent)>;

struct Pair {
  Pair(const Route& route, const End& first_end, const End& second_end)
      : first(route, connected(first_end)), second(route, connected(second_end)) {
    const std::string address = hear(first.socket);
    tell(first.socket, hear(second.socket));
    tell(second.socket, address);
    for (const Child* child : {&first, &second}) hear(child->socket);
    for (const Child* child : {&first, &second}) tell(child->socket);
  }

  static std::function<void(const io::Fd&)> connected(const End& end) {
    return [end](const io::Fd& parent) {
      UcxLink link(Fabrics::any);
      tell(parent, link.address());
      link.connect(hear(parent));
      tell(parent);
      hear(parent);
      end(link, parent);
    };
  }

  Child first;
  Child second;
};

struct Abandoned {};

UcxLink::Check give_up_after(Duration timeout) {
  return [deadline = Clock::now() + timeout] {
    if (Clock::now() > deadline) throw Abandoned();
  };
}

device::Span span(std::string& bytes) { return {bytes.data(), bytes.size()}; }

std::string pattern(std::size_t size) {
  std::string bytes;
  for (int i = 0; i < 251; ++i) bytes += static_cast<char>(i + size);
  while (bytes.size() < size) bytes += bytes;
  bytes.resize(size);
  return bytes;
}

std::vector<tcp_info> tcp_sockets() {
  std::vector<tcp_info> sockets;
  for (int fd = 3; fd < 1024; ++fd) {
    tcp_info info{};
    socklen_t size = sizeof info;
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0) sockets.push_back(info);
  }
  return sockets;
}

std::string failure_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  } catch (const Abandoned&) {
    return "abandoned";
  }
  return "";
}

/// Moves pieces until that fails, or until the parent speaks.
void stream(UcxLink& link, bool sends, std::string& bytes, const io::Fd& parent) {
  const auto check = [&] {
    if (is_readable(parent, 0ms)) throw Abandoned();
  };
  for (bool first = true;; first = false) {
    sends ? link.send(span(bytes), check) : link.receive(span(bytes), check);
    if (first) tell(parent);
  }
}

class UcxRoute : public testing::TestWithParam<Route> {};
INSTANTIATE_TEST_SUITE_P(Routes, UcxRoute, testing::Values(kTcp, kCma));

TEST_P(UcxRoute, MessagesOfEverySizeCrossBothWaysByTheNamedTransport) {
  const bool cma = GetParam().name == kCma.name;
  const auto end = [cma](bool starts) {
    return [=](UcxLink& link, const io::Fd& parent) {
      for (const std::size_t size : {0UL, 1UL, 8000UL, 100'001UL, kPiece}) {
        std::string sent = pattern(size), received(size, 0);
        if (starts) link.send(span(sent), give_up_after(20s));
        link.receive(span(received), give_up_after(20s));
        if (!starts) link.send(span(sent), give_up_after(20s));
        EXPECT_TRUE(received == sent) << size;
      }
      EXPECT_EQ(link.transports(), cma ? "tcp/lo, cma/memory" : "tcp/lo");
      std::size_t by_tcp = 0;
      for (const tcp_info& socket : tcp_sockets()) by_tcp += socket.tcpi_bytes_received;
      EXPECT_EQ(by_tcp < kPiece, cma) << by_tcp;
      tell(parent);
      hear(parent);
    };
  };
  Pair pair(GetParam(), end(true), end(false));
  for (const Child* child : {&pair.first, &pair.second}) hear(child->socket);
  for (Child* child : {&pair.first, &pair.second}) {
    tell(child->socket);
    child->expect_success();
  }
}

TEST_P(UcxRoute, ASenderMayDieOnceItsSendHasReturned) {
  for (const std::size_t size : {1UL, kPiece}) {
    Pair pair(
        GetParam(),
        [&](UcxLink& link, const io::Fd&) {
          std::string bytes = pattern(size);
          link.send(span(bytes), give_up_after(20s));
          raise(SIGKILL);
        },
        [&](UcxLink& link, const io::Fd&) {
          std::string bytes(size, 0);
          link.receive(span(bytes), give_up_after(20s));
          EXPECT_TRUE(bytes == pattern(size));
        });
    pair.second.expect_success();
  }
}

TEST_P(UcxRoute, AReceiveOfAnotherSizeFailsAtBothEnds) {
  for (const std::size_t size : {1UL << 19, 1UL << 21}) {
    Pair pair(
        GetParam(),
        [](UcxLink& link, const io::Fd&) {
          std::string bytes(1 << 20, 0);
          EXPECT_THROW(link.send(span(bytes), give_up_after(20s)), Error);
        },
        [&](UcxLink& link, const io::Fd&) {
          std::string bytes(size, 0);
          EXPECT_THROW(link.receive(span(bytes), give_up_after(20s)), Error);
        });
    pair.first.expect_success();
    pair.second.expect_success();
  }
}

TEST_P(UcxRoute, AWaitSleepsBetweenChecksAndEndsWithTheirException) {
  for (const bool sends : {true, false}) {
    Pair pair(
        GetParam(),
        [&](UcxLink& link, const io::Fd&) {
          std::string bytes(1 << 20, 0);
          const auto check = [calls = 0]() mutable {
            if (++calls == 5) throw Abandoned();
          };
          const std::clock_t start = std::clock();
          EXPECT_THROW(sends ? link.send(span(bytes), check) : link.receive(span(bytes), check),
                       Abandoned);
          EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC / 25);
        },
        [](UcxLink&, const io::Fd& parent) { hear(parent); });
    pair.first.expect_success();
  }
}

TEST_P(UcxRoute, APeerThatIsKilledInMidStreamIsAnError) {
  for (const bool sends : {true, false}) {
    const auto end = [](bool sender) {
      return [=](UcxLink& link, const io::Fd& parent) {
        std::string bytes(kPiece, 0);
        EXPECT_THROW(stream(link, sender, bytes, parent), Error);
      };
    };
    Pair pair(GetParam(), end(sends), end(!sends));
    hear(pair.first.socket);
    std::this_thread::sleep_for(2ms);  // to be inside a piece; any moment must do
    kill(pair.second.pid, SIGKILL);
    pair.first.expect_success();
  }
}

TEST_P(UcxRoute, MemoryIsLeftAloneAfterGivingUpOnAStoppedPeer) {
  for (const bool sends : {true, false}) {
    Pair pair(
        GetParam(),
        [&](UcxLink& link, const io::Fd& parent) {
          std::string bytes(kPiece, 'a');
          EXPECT_THROW(stream(link, sends, bytes, parent), Abandoned);
          hear(parent);
          std::memset(bytes.data(), 'z', kPiece);
          tell(parent);
          hear(parent);
          EXPECT_TRUE(bytes == std::string(kPiece, 'z'));
        },
        [&](UcxLink& link, const io::Fd&) {
          std::string bytes(kPiece, 'a');
          const auto transfer = [&] {
            sends ? link.receive(span(bytes), give_up_after(20s))
                  : link.send(span(bytes), give_up_after(20s));
          };
          std::string failure;
          while ((failure = failure_of(transfer)).empty()) ASSERT_EQ(bytes.back(), 'a');
          EXPECT_TRUE(failure.starts_with("UCX cannot")) << failure;
        });
    hear(pair.first.socket);
    std::this_thread::sleep_for(2ms);  // to be inside a piece; any moment must do
    kill(pair.second.pid, SIGSTOP);
    io::await_stopped(pair.second.pid);
    tell(pair.first.socket);
    hear(pair.first.socket);
    kill(pair.second.pid, SIGCONT);
    pair.second.expect_success();
    tell(pair.first.socket);
    pair.first.expect_success();
  }
}

TEST(Ucx, LinksOfOneProcessWorkInThreadsOfTheirOwn) {
  Child(kTcp, [](const io::Fd&) {
    UcxLink sender(Fabrics::any), receiver(Fabrics::any);
    sender.connect(receiver.address());
    receiver.connect(sender.address());
    std::string sent = pattern(1 << 20), received(sent.size(), 0);
    const std::jthread thread([&] { sender.send(span(sent), give_up_after(20s)); });
    receiver.receive(span(received), give_up_after(20s));
    EXPECT_TRUE(received == sent);
  }).expect_success();
}

TEST(Ucx, GpuMemoryIsRefusedWithoutATransportForIt) {
  Child(kTcp, [](const io::Fd&) {
    UcxLink link(Fabrics::any), peer(Fabrics::any);
    link.connect(peer.address());
    const device::Span memory{.gpu = device::Gpu{}};
    EXPECT_TRUE(link.takes({}));
    EXPECT_FALSE(link.takes(memory));
    EXPECT_EQ(failure_of([&] { link.send(memory, give_up_after(20s)); }),
              "this UCX cannot use GPU memory");
  }).expect_success();
}

TEST(Ucx, LoadingLeavesSignalsAndTheEnvironmentAlone) {
  Child(kTcp, [](const io::Fd&) {
    const auto handlers = [] {
      stack_t stack{};
      sigaltstack(nullptr, &stack);
      std::vector<void*> found{stack.ss_sp};
      for (int signal = 1; signal < NSIG; ++signal) {
        struct sigaction action{};
        sigaction(signal, nullptr, &action);
        // glibc takes the ones between for itself when the first thread starts.
        if (signal < 32 || signal >= SIGRTMIN)
          found.push_back(reinterpret_cast<void*>(action.sa_handler));
      }
      return found;
    };
    std::signal(SIGHUP, [](int) {});
    const auto before = std::pair(handlers(), io::environment_variables());
    const UcxLink link(Fabrics::any);
    EXPECT_EQ(handlers(), before.first);
    EXPECT_TRUE(io::environment_variables() == before.second);
  }).expect_success();
}

TEST(Ucx, AListedDeviceThatDoesNotWorkIsAnErrorAndNoReasonToUseTcp) {
  const std::string root = io::make_scratch_directory();
  for (const char* transports : {"all", "tcp"}) {
    std::filesystem::remove_all(root + "/class");
    Child({"", transports}, [&](const io::Fd&) {
      set_variable("SYSFS_PATH", root);
      EXPECT_FALSE(has_rdma_device());
      std::filesystem::create_directories(root + "/class/infiniband");
      EXPECT_FALSE(has_rdma_device());
      std::filesystem::create_directory(root + "/class/infiniband/mlx5_0");
      EXPECT_TRUE(has_rdma_device());
      const std::size_t inherited = tcp_sockets().size();
      for (int attempt = 0; attempt < 2; ++attempt) {
        const std::string failure = failure_of([] { const UcxLink link(Fabrics::rdma); });
        EXPECT_TRUE(failure.starts_with("UCX finds no usable RDMA device")) << failure;
      }
      EXPECT_EQ(tcp_sockets().size(), inherited);
    }).expect_success();
  }
  io::remove_scratch_directory(root);
}

TEST(Ucx, OnlyRdmaAndGpuCopiesAreKeptOfWhatTheUserAllows) {
  const std::string without_rdma = R"(
#            md 0  :  component 1  tcp
#      resource 0  :  md 0  dev 0  flags -- tcp/eth0
#      resource 1  :  md 1  dev 1  flags -- cma/memory
#      resource 2  :  md 2  dev 2  flags -- cuda_copy/cuda
#      resource 3  :  md 3  dev 2  flags -- cuda_ipc/cuda
#      resource 4  :  md 4  dev 3  flags a- ud_verbs/mlx5_0:1)";
  EXPECT_EQ(ucp::rdma_transports(without_rdma), "");
  EXPECT_EQ(ucp::rdma_transports(without_rdma + R"(
#      resource 5  :  md 4  dev 3  flags -- rc_mlx5/mlx5_0:1
#      resource 6  :  md 5  dev 4  flags -- rc_mlx5/mlx5_1:1)"),
            "cuda_copy,rc_mlx5,ud_verbs:aux");
}

}  // namespace
}  // namespace monarch::rdma
