#include "monarch/device/driver.h"

#include <link.h>

#include <string>
#include <string_view>

#include "monarch/base/check.h"
#include "monarch/base/error.h"

namespace monarch::device {
namespace {

// Torch brings its own copy of HIP, and a second one would know nothing of the first one's memory.
std::string loaded_hip() {
  std::string found;
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* result) {
        const std::string_view path = library->dlpi_name;
        if (!path.substr(path.rfind('/') + 1).starts_with("libamdhip64.so")) return 0;
        *static_cast<std::string*>(result) = path;
        return 1;
      },
      &found);
  if (found.empty()) throw Error(Code::system, "this process has not loaded libamdhip64.so");
  return found;
}

}  // namespace

Symbol::Symbol(const Driver& driver, const char* cuda_name, const char* hip_name)
    : driver_(driver),
      name_(driver.vendor == Vendor::cuda ? cuda_name : hip_name),
      address_(name_ != nullptr ? driver.library.find<void>(name_) : nullptr) {}

void Symbol::check(Status status) const {
  if (status == kSuccess) return;
  const char* reason = nullptr;
  if (driver_.vendor == Vendor::cuda) {
    driver_.cuda_reason.raw(status, &reason);
  } else {
    reason = driver_.hip_reason.raw(status);
  }
  throw Error(Code::system, name_, " failed: ", reason != nullptr ? reason : "unknown error", " (",
              status, ")");
}

void* Symbol::address() const {
  MONARCH_CHECK(address_ != nullptr);
  return address_;
}

Status Symbol::forget(Status status) const {
  if (status != kSuccess && driver_.vendor == Vendor::hip) driver_.take_last_error.raw();
  return status;
}

const Driver& Driver::of(Vendor vendor) {
  if (vendor == Vendor::cuda) {
    static const Driver cuda{vendor, io::Library("libcuda.so.1")};
    return cuda;
  }
  static const Driver hip{vendor, io::Library(loaded_hip())};
  return hip;
}

}  // namespace monarch::device
