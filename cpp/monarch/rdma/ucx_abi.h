#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <string>
#include <type_traits>

#include "monarch/io/library.h"

// The part of UCX 1.13's interface that we use, so that we build without its headers. Later
// versions only append fields, which they ignore unless the mask names them. The tests compare it
// with ucp.h.
namespace monarch::rdma::ucp {

inline constexpr unsigned kMajor = 1;
inline constexpr unsigned kMinor = 13;

struct Config;
struct Context;
struct Worker;
struct Address;
struct Endpoint;

/// Negative for a failure.
enum class Status : std::int8_t { ok = 0, in_progress = 1, busy = -15, last = -100 };
enum class ThreadMode : unsigned { serialized = 1 };
enum class ErrorMode : unsigned { peer = 1 };
enum class MemoryType : unsigned { host = 0, cuda = 1, rocm = 3 };

struct ContextParams {
  static constexpr std::uint64_t kFeatures = 1 << 0, kWorkersShared = 1 << 5;
  static constexpr std::uint64_t kFeatureTag = 1 << 0, kFeatureWakeup = 1 << 4;

  std::uint64_t field_mask;
  std::uint64_t features;
  std::uint64_t unused[4];
  int mt_workers_shared;
  std::uint64_t rest[3];
};

struct ContextAttributes {
  static constexpr std::uint64_t kMemoryTypes = 1 << 2;

  std::uint64_t field_mask;
  std::uint64_t unused[2];
  std::uint64_t memory_types;
  std::uint64_t rest[4];
};

struct WorkerParams {
  static constexpr std::uint64_t kThreadMode = 1 << 0, kFlags = 1 << 5;
  static constexpr std::uint64_t kIgnoreRequestLeak = 1 << 0;

  std::uint64_t field_mask;
  ThreadMode thread_mode;
  std::uint64_t unused[19];
  std::uint64_t flags;
  std::uint64_t rest[3];
};

struct ErrorHandler {
  void (*cb)(void* arg, Endpoint*, Status);
  void* arg;
};

struct EndpointParams {
  static constexpr std::uint64_t kAddress = 1 << 0, kErrorMode = 1 << 1, kErrorHandler = 1 << 2;

  std::uint64_t field_mask;
  const Address* address;
  ErrorMode err_mode;
  ErrorHandler err_handler;
  std::uint64_t rest[8];
};

struct RequestParams {
  static constexpr std::uint32_t kFlags = 1 << 4, kMemoryType = 1 << 6;
  static constexpr std::uint32_t kForceClose = 1 << 0;

  std::uint32_t op_attr_mask;
  std::uint32_t flags;
  std::uint64_t unused[5];
  MemoryType memory_type;
  std::uint64_t rest[2];
};

// An operation returns a request, or a `Status` in place of the pointer if it has ended at once.
#define MONARCH_UCX_FUNCTIONS(F)                                                                  \
  F(ucs_status_string, const char*(Status))                                                       \
  F(ucp_config_read, Status(const char*, const char*, Config**))                                  \
  F(ucp_config_modify, Status(Config*, const char*, const char*))                                 \
  F(ucp_config_release, void(Config*))                                                            \
  F(ucp_init_version, Status(unsigned, unsigned, const ContextParams*, const Config*, Context**)) \
  F(ucp_cleanup, void(Context*))                                                                  \
  F(ucp_context_query, Status(Context*, ContextAttributes*))                                      \
  F(ucp_context_print_info, void(Context*, std::FILE*))                                           \
  F(ucp_worker_create, Status(Context*, const WorkerParams*, Worker**))                           \
  F(ucp_worker_destroy, void(Worker*))                                                            \
  F(ucp_worker_get_address, Status(Worker*, Address**, std::size_t*))                             \
  F(ucp_worker_release_address, void(Worker*, Address*))                                          \
  F(ucp_worker_get_efd, Status(Worker*, int*))                                                    \
  F(ucp_worker_progress, unsigned(Worker*))                                                       \
  F(ucp_worker_arm, Status(Worker*))                                                              \
  F(ucp_ep_create, Status(Worker*, const EndpointParams*, Endpoint**))                            \
  F(ucp_ep_print_info, void(Endpoint*, std::FILE*))                                               \
  F(ucp_ep_close_nbx, void*(Endpoint*, const RequestParams*))                                     \
  F(ucp_tag_send_nbx,                                                                             \
    void*(Endpoint*, const void*, std::size_t, std::uint64_t, const RequestParams*))              \
  F(ucp_tag_recv_nbx,                                                                             \
    void*(Worker*, void*, std::size_t, std::uint64_t, std::uint64_t, const RequestParams*))       \
  F(ucp_request_check_status, Status(void*))                                                      \
  F(ucp_request_cancel, void(Worker*, void*))                                                     \
  F(ucp_request_free, void(void*))

struct Functions {
  io::Library library;
#define MONARCH_UCX_FIND(name, ...) \
  std::add_pointer_t<__VA_ARGS__> name = library.find<__VA_ARGS__>(#name);
  MONARCH_UCX_FUNCTIONS(MONARCH_UCX_FIND)
#undef MONARCH_UCX_FIND
};

/// From what `ucp_context_print_info` prints, a value for `UCX_TLS` that keeps only RDMA and the
/// copying of GPU memory. Empty if it lists no RDMA transport.
std::string rdma_transports(const std::string& report);

}  // namespace monarch::rdma::ucp
