#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

namespace monarch {

/// A buffer is a run of bytes with shared ownership, on the heap or in shared memory. Copies are
/// cheap and share the bytes. Any thread may drop one, under any lock.
class Buffer {
 public:
  static constexpr std::size_t kAlignment = 64;

  Buffer() = default;
  Buffer(std::shared_ptr<char> data, std::size_t size, std::optional<std::uint32_t> segment = {})
      : data_(std::move(data)), size_(size), segment_(segment) {}

  /// Returns uninitialised heap memory.
  static Buffer allocate(std::size_t size) {
    if (size == 0) return {};
    std::size_t space = size + kAlignment;
    auto block = std::make_shared_for_overwrite<char[]>(space);
    void* start = block.get();
    std::align(kAlignment, size, start, space);
    return {{std::move(block), static_cast<char*>(start)}, size};
  }

  static Buffer copy_of(std::string_view bytes) {
    Buffer buffer = allocate(bytes.size());
    bytes.copy(buffer.data(), bytes.size());
    return buffer;
  }

  char* data() const { return data_.get(); }
  std::size_t size() const { return size_; }
  std::string_view view() const { return {data(), size_}; }
  /// The slot in this proc's segment pool, if that is where the bytes are.
  std::optional<std::uint32_t> segment() const { return segment_; }

 private:
  std::shared_ptr<char> data_;
  std::size_t size_ = 0;
  std::optional<std::uint32_t> segment_;
};

}  // namespace monarch
