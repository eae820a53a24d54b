#pragma once

#include <array>
#include <cstddef>

#include "monarch/device/memory.h"
#include "monarch/io/library.h"

// The part of CUDA's driver API and of HIP's runtime API that we use, declared here so that the
// build needs neither. test_driver_headers.py compares each declaration with the vendors' headers.
namespace monarch::device {

using Status = int;
using Context = void*;
using Stream = void*;
using Event = void*;
using Address = void*;  // on a GPU

/// An IPC handle names GPU memory for other processes.
struct IpcHandle {
  std::array<char, 64> bytes;
};

constexpr Status kSuccess = 0;
constexpr Status kNotReady = 600;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventDisableTiming = 2;
constexpr unsigned kHostPortable = 1;
constexpr unsigned kIpcLazyPeerAccess = 1;

struct Driver;

/// A symbol is the untyped part of a driver's function.
class Symbol {
 public:
  /// A vendor whose name is null does not have the function, and must not be asked for it.
  Symbol(const Driver& driver, const char* cuda_name, const char* hip_name);

  /// Throws an `Error` that names this function and the reason, unless `status` is success.
  void check(Status status) const;

 protected:
  void* address() const;
  /// Returns `status`, which HIP would otherwise also report after the program's next kernel.
  Status forget(Status status) const;

 private:
  const Driver& driver_;
  const char* name_;
  void* address_;
};

template <class Signature>
class Function;

/// This is a typed function of a driver. Calling it throws `Error` if it fails.
template <class Result, class... Parameters>
class Function<Result(Parameters...)> : public Symbol {
 public:
  using Symbol::Symbol;

  void operator()(Parameters... arguments) const { check(attempt(arguments...)); }
  Status attempt(Parameters... arguments) const { return forget(raw(arguments...)); }
  Result raw(Parameters... arguments) const {
    return reinterpret_cast<Result (*)(Parameters...)>(address())(arguments...);
  }
};

/// A driver is the table of CUDA's or HIP's functions that we call.
struct Driver {
  /// Loads the driver at the first call that succeeds, and keeps it for good. Any thread.
  static const Driver& of(Vendor vendor);

  Vendor vendor;
  io::Library library;

  // CUDA's thread has a stack of contexts.
  Function<Status(unsigned)> init{*this, "cuInit", nullptr};
  Function<Status(Status, const char**)> cuda_reason{*this, "cuGetErrorString", nullptr};
  Function<Status(int*, int)> find_device{*this, "cuDeviceGet", nullptr};
  Function<Status(Context*, int)> retain_context{*this, "cuDevicePrimaryCtxRetain", nullptr};
  Function<Status(Context)> push_context{*this, "cuCtxPushCurrent_v2", nullptr};
  Function<Status(Context*)> pop_context{*this, "cuCtxPopCurrent_v2", nullptr};
  Function<Status(Address, Context, Address, Context, std::size_t, Stream)> copy_across_contexts{
      *this, "cuMemcpyPeerAsync", nullptr};

  // HIP's thread has a device and a last error.
  Function<const char*(Status)> hip_reason{*this, nullptr, "hipGetErrorString"};
  Function<Status()> take_last_error{*this, nullptr, "hipGetLastError"};
  Function<Status(int*)> get_device{*this, nullptr, "hipGetDevice"};
  Function<Status(int)> set_device{*this, nullptr, "hipSetDevice"};
  Function<Status(Address, int, Address, int, std::size_t, Stream)> copy_across_devices{
      *this, nullptr, "hipMemcpyPeerAsync"};

  Function<Status(Stream*, unsigned)> create_stream{*this, "cuStreamCreate",
                                                    "hipStreamCreateWithFlags"};
  Function<Status(Stream)> synchronize{*this, "cuStreamSynchronize", "hipStreamSynchronize"};

  Function<Status(Event*, unsigned)> create_event{*this, "cuEventCreate",
                                                  "hipEventCreateWithFlags"};
  Function<Status(Event, Stream)> record_event{*this, "cuEventRecord", "hipEventRecord"};
  Function<Status(Event)> query_event{*this, "cuEventQuery", "hipEventQuery"};
  Function<Status(Event)> destroy_event{*this, "cuEventDestroy_v2", "hipEventDestroy"};

  Function<Status(Address, void*, std::size_t, Stream)> copy_to_gpu{*this, "cuMemcpyHtoDAsync_v2",
                                                                    "hipMemcpyHtoDAsync"};
  Function<Status(void*, Address, std::size_t, Stream)> copy_to_cpu{*this, "cuMemcpyDtoHAsync_v2",
                                                                    "hipMemcpyDtoHAsync"};
  Function<Status(Address, Address, std::size_t, Stream)> copy_on_gpu{*this, "cuMemcpyDtoDAsync_v2",
                                                                      "hipMemcpyDtoDAsync"};

  Function<Status(void**, std::size_t, unsigned)> allocate_pinned{*this, "cuMemHostAlloc",
                                                                  "hipHostMalloc"};
  Function<Status(void*)> free_pinned{*this, "cuMemFreeHost", "hipHostFree"};

  Function<Status(Address*, std::size_t*, Address)> find_allocation{
      *this, "cuMemGetAddressRange_v2", "hipMemGetAddressRange"};
  Function<Status(IpcHandle*, Address)> get_handle{*this, "cuIpcGetMemHandle",
                                                   "hipIpcGetMemHandle"};
  Function<Status(Address*, IpcHandle, unsigned)> open_handle{*this, "cuIpcOpenMemHandle_v2",
                                                              "hipIpcOpenMemHandle"};
  Function<Status(Address)> close_handle{*this, "cuIpcCloseMemHandle", "hipIpcCloseMemHandle"};
};

}  // namespace monarch::device
