#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

// Memory on the CPU or on a GPU. The driver is found at the first use of a GPU, and never before.
// Any thread may call anything here. A driver's failure is an `Error`.
namespace monarch::device {

enum class Vendor : std::uint8_t { cuda, hip };

/// This names a GPU, and a stream on it.
struct Gpu {
  Vendor vendor = Vendor::cuda;
  int index = 0;              // as this process numbers them
  std::uintptr_t stream = 0;  // on which the program uses the memory
};

/// A span is a run of bytes on the CPU or on a GPU, which it does not own.
struct Span {
  char* data = nullptr;
  std::size_t size = 0;
  std::optional<Gpu> gpu;

  Span part(std::size_t offset, std::size_t length) const { return {data + offset, length, gpu}; }
};

/// A fence marks the work that has been queued on a stream so far.
class Fence {
 public:
  explicit Fence(const Gpu& gpu);
  /// Never blocks.
  bool passed() const;

 private:
  Gpu gpu_;
  std::shared_ptr<void> event_;
};

/// Copies all of `from` to `to`, which is as large, and returns when that is done. It waits for
/// none of the program's streams. The two may overlap, which on a GPU is slower.
void copy(const Span& to, const Span& from);

/// Runs `action` with the GPU current on this thread, as other libraries need it to be.
void with_current(const Gpu& gpu, const std::function<void()>& action);

/// Host memory that `gpu` reads and writes at full speed. Freeing it may wait for all of the GPU's
/// work, so it is best kept.
std::shared_ptr<char> allocate_pinned(const Gpu& gpu, std::size_t size);

/// Names GPU memory for other processes of this host. Empty if the driver cannot share it, which is
/// the case for torch's expandable segments.
std::string share(const Span& memory);

/// The first `size` bytes of what another process has shared, mapped for `gpu` while the pointer
/// lives. Null if the driver cannot do that; an `Error` if `shared` is malformed or too small.
/// Dropping the last pointer into an allocation may wait for all of the GPU's work.
std::shared_ptr<char> borrow(const Gpu& gpu, const std::string& shared, std::size_t size);

}  // namespace monarch::device
