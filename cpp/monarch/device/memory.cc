#include "monarch/device/memory.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "monarch/base/check.h"
#include "monarch/base/error.h"
#include "monarch/device/driver.h"

namespace monarch::device {
namespace {

constexpr std::size_t kDetourBytes = 4U << 20U;

struct Allocation {
  char* base = nullptr;
  std::size_t size = 0;

  bool holds(std::size_t offset, std::size_t length) const {
    return offset <= size && length <= size - offset;
  }
};

// The bytes that `share` returns. They never leave the host, so their order is the machine's.
struct Shared {
  IpcHandle handle;
  std::uint64_t vendor;
  std::uint64_t offset;
  std::uint64_t size;
};

// What this process keeps for one GPU.
struct Device {
  struct Mapping {
    Allocation allocation;
    std::size_t users = 0;
  };

  explicit Device(const Gpu& gpu);

  const Driver& driver;
  const int index;
  Context context = nullptr;  // CUDA's primary one, which torch uses too
  Stream stream = nullptr;

  std::mutex mutex;  // held while a handle opens or closes, so that the two cannot cross
  std::map<decltype(IpcHandle::bytes), Mapping> mappings;
};

// Points the calling thread at a GPU for a while. The thread may be the program's.
class Current {
 public:
  explicit Current(const Device& device) : device_(device) {
    const Driver& driver = device.driver;
    if (driver.vendor == Vendor::cuda) {
      driver.push_context(device.context);
    } else {
      driver.get_device(&previous_);
      if (previous_ != device.index) driver.set_device(device.index);
    }
  }

  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;

  ~Current() {
    const Driver& driver = device_.driver;
    if (driver.vendor == Vendor::cuda) {
      Context popped = nullptr;
      driver.pop_context.attempt(&popped);
    } else if (previous_ != device_.index) {
      driver.set_device.attempt(previous_);
    }
  }

 private:
  const Device& device_;
  int previous_ = 0;
};

Device::Device(const Gpu& gpu) : driver(Driver::of(gpu.vendor)), index(gpu.index) {
  if (gpu.vendor == Vendor::cuda) {
    int device = 0;
    driver.init(0);
    driver.find_device(&device, index);
    driver.retain_context(&context, device);
  }
  const Current current(*this);
  driver.create_stream(&stream, kStreamNonBlocking);
}

Device& device_of(const Gpu& gpu) {
  static std::mutex mutex;
  // Never destroyed: other threads may use a GPU while the process exits.
  static auto& devices = *new std::map<std::pair<Vendor, int>, Device>;
  const std::lock_guard lock(mutex);
  return devices.try_emplace({gpu.vendor, gpu.index}, gpu).first->second;
}

// For destructors. A driver refuses once it has shut down or faulted, and then nothing can be done.
void release(const Device& device, const Function<Status(void*)>& function, void* object) try {
  const Current current(device);
  function.attempt(object);
} catch (const Error&) {
  return;
}

std::optional<Allocation> allocation_around(const Driver& driver, Address address) {
  Address base = nullptr;
  std::size_t size = 0;
  if (driver.find_allocation.attempt(&base, &size, address) != kSuccess) return std::nullopt;
  return Allocation{static_cast<char*>(base), size};
}

// Each call that gives an allocation needs one of `close_mapping`.
std::optional<Allocation> open_mapping(Device& device, const IpcHandle& handle) {
  const std::lock_guard lock(device.mutex);
  auto found = device.mappings.find(handle.bytes);
  if (found == device.mappings.end()) {
    const Driver& driver = device.driver;
    const Current current(device);
    Address base = nullptr;
    if (driver.open_handle.attempt(&base, handle, kIpcLazyPeerAccess) != kSuccess) return {};
    const auto allocation = allocation_around(driver, base);
    if (!allocation || allocation->base != base) {
      driver.close_handle.attempt(base);
      return {};
    }
    found = device.mappings.emplace(handle.bytes, Device::Mapping{*allocation}).first;
  }
  ++found->second.users;
  return found->second.allocation;
}

void close_mapping(Device& device, const IpcHandle& handle) {
  const std::lock_guard lock(device.mutex);
  Device::Mapping& mapping = device.mappings.at(handle.bytes);
  if (--mapping.users > 0) return;
  release(device, device.driver.close_handle, mapping.allocation.base);
  device.mappings.erase(handle.bytes);
}

void copy_apart(const Span& to, const Span& from) {
  const Device& device = device_of(to.gpu ? *to.gpu : *from.gpu);
  const Driver& driver = device.driver;
  const Current current(device);
  // Between two GPUs, only the calls that name both can reach torch's expandable segments.
  if (!from.gpu) {
    driver.copy_to_gpu(to.data, from.data, from.size, device.stream);
  } else if (!to.gpu) {
    driver.copy_to_cpu(to.data, from.data, from.size, device.stream);
  } else if (to.gpu->index == from.gpu->index) {
    driver.copy_on_gpu(to.data, from.data, from.size, device.stream);
  } else if (driver.vendor == Vendor::cuda) {
    driver.copy_across_contexts(to.data, device.context, from.data, device_of(*from.gpu).context,
                                from.size, device.stream);
  } else {
    driver.copy_across_devices(to.data, device.index, from.data, from.gpu->index, from.size,
                               device.stream);
  }
  driver.synchronize(device.stream);
}

bool overlap(const Span& one, const Span& other) {
  const std::less<> is_below;
  return one.gpu && other.gpu && is_below(one.data, other.data + other.size) &&
         is_below(other.data, one.data + one.size);
}

// A driver copies in no fixed order. Here each piece is read before another is written over it.
void copy_by_way_of_the_cpu(const Span& to, const Span& from) {
  std::string detour(std::min(kDetourBytes, from.size), '\0');
  for (std::size_t done = 0; done < from.size; done += kDetourBytes) {
    const Span piece{detour.data(), std::min(kDetourBytes, from.size - done), {}};
    const std::size_t at = to.data < from.data ? done : from.size - done - piece.size;
    copy_apart(piece, from.part(at, piece.size));
    copy_apart(to.part(at, piece.size), piece);
  }
}

}  // namespace

Fence::Fence(const Gpu& gpu) : gpu_(gpu) {
  const Device& device = device_of(gpu);
  const Current current(device);
  Event event = nullptr;
  device.driver.create_event(&event, kEventDisableTiming);
  event_.reset(event,
               [&device](Event done) { release(device, device.driver.destroy_event, done); });
  // NOLINTNEXTLINE(performance-no-int-to-ptr): torch gives a stream as an integer
  device.driver.record_event(event, reinterpret_cast<Stream>(gpu.stream));
}

bool Fence::passed() const {
  const Device& device = device_of(gpu_);
  const Current current(device);
  const Status status = device.driver.query_event.attempt(event_.get());
  if (status == kNotReady) return false;
  device.driver.query_event.check(status);
  return true;
}

void with_current(const Gpu& gpu, const std::function<void()>& action) {
  const Current current(device_of(gpu));
  action();
}

void copy(const Span& to, const Span& from) {
  MONARCH_CHECK(to.size == from.size);
  if (from.size == 0) return;
  if (!to.gpu && !from.gpu) {
    std::memmove(to.data, from.data, from.size);
    return;
  }
  if (to.gpu && from.gpu && to.gpu->vendor != from.gpu->vendor) {
    throw Error(Code::invalid_argument, "cannot copy between a CUDA GPU and a HIP GPU");
  }
  if (overlap(to, from)) {
    copy_by_way_of_the_cpu(to, from);
  } else {
    copy_apart(to, from);
  }
}

std::shared_ptr<char> allocate_pinned(const Gpu& gpu, std::size_t size) {
  const Device& device = device_of(gpu);
  const Current current(device);
  void* memory = nullptr;
  device.driver.allocate_pinned(&memory, size, kHostPortable);
  return {static_cast<char*>(memory),
          [&device](char* done) { release(device, device.driver.free_pinned, done); }};
}

std::string share(const Span& memory) {
  if (!memory.gpu || memory.size == 0) return {};
  const Device& device = device_of(*memory.gpu);
  const Current current(device);
  // A handle names a whole allocation, of which torch gives each tensor a part.
  const auto allocation = allocation_around(device.driver, memory.data);
  if (!allocation) return {};
  Shared shared{.vendor = static_cast<std::uint64_t>(memory.gpu->vendor),
                .offset = static_cast<std::uint64_t>(memory.data - allocation->base),
                .size = memory.size};
  if (!allocation->holds(shared.offset, shared.size)) return {};
  if (device.driver.get_handle.attempt(&shared.handle, allocation->base) != kSuccess) return {};
  return {reinterpret_cast<const char*>(&shared), sizeof shared};
}

std::shared_ptr<char> borrow(const Gpu& gpu, const std::string& shared, std::size_t size) {
  if (shared.empty()) return nullptr;
  Shared part{};
  if (shared.size() != sizeof part) throw Error(Code::protocol, "malformed name of GPU memory");
  std::memcpy(&part, shared.data(), sizeof part);
  if (size > part.size) {
    throw Error(Code::out_of_range, "cannot borrow ", size, " bytes of GPU memory: only ",
                part.size, " are shared");
  }
  if (part.vendor != static_cast<std::uint64_t>(gpu.vendor)) return nullptr;

  Device& device = device_of(gpu);
  const auto allocation = open_mapping(device, part.handle);
  if (!allocation) return nullptr;
  const std::shared_ptr<char> whole(
      allocation->base, [&device, handle = part.handle](char*) { close_mapping(device, handle); });
  if (!allocation->holds(part.offset, part.size)) {
    throw Error(Code::protocol, "shared GPU memory lies outside its allocation");
  }
  return {whole, allocation->base + part.offset};
}

}  // namespace monarch::device
