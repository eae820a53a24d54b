#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <string_view>

#include "monarch/io/fd.h"

namespace monarch::transport {

/// The size of a proc's segment pool, in segments.
inline constexpr std::uint32_t kSegmentsMax = 256;

/// This says what the reader of a ring is doing with one of the writer's segments.
enum class SegmentUse : std::uint8_t {
  none,
  held,
  spoiled,  // returned, but a forked child may still map it, so it must not be written again
};

/// A ring is a stream of bytes in shared memory, from one writer to one reader, each with a `Ring`
/// of its own. Neither ever waits for the other. The methods throw `Error` if the peer corrupts it.
class Ring {
 public:
  static constexpr std::size_t kCapacity = 256U << 10U;

  static io::Fd make_memory();
  explicit Ring(const io::Fd& memory);

  // For the writer.

  /// Copies what fits and returns how much. The reader sees none of it before `publish`.
  std::size_t write(std::string_view bytes);
  void publish();
  /// Asks to be told of new room. Returns true if some has appeared in the meantime.
  bool await_room();
  /// True if the reader's I/O thread is not already about to look.
  bool needs_poke() { return !shared().poked.exchange(true); }

  // For the reader.

  /// Fills what it can of `bytes` and returns how much.
  std::size_t read(std::span<char> bytes);
  /// Frees what was read. Returns true if the writer asked to be told.
  bool release();
  void accept_poke() { shared().poked.store(false); }

  /// For both, from any thread.
  std::atomic<SegmentUse>& segment_use(std::uint32_t segment) const {
    return shared().segment_uses.at(segment);
  }
  /// The writer has let go of the segment that the reader keeps mapped in this slot.
  std::atomic<bool>& retired(std::uint32_t segment) const { return shared().retired.at(segment); }

 private:
  struct Shared {
    alignas(64) std::atomic<std::uint64_t> written;
    alignas(64) std::atomic<std::uint64_t> read;
    std::atomic<bool> writer_waits;
    alignas(64) std::atomic<bool> poked;
    alignas(64) std::array<std::atomic<SegmentUse>, kSegmentsMax> segment_uses;
    std::array<std::atomic<bool>, kSegmentsMax> retired;
    alignas(64) std::array<char, kCapacity> bytes;
  };

  Shared& shared() const { return *reinterpret_cast<Shared*>(mapping_.data()); }
  void look_ahead(std::uint64_t limit);

  io::Mapping mapping_;
  std::uint64_t position_ = 0;
  // How far this side may go, as last seen. Kept here to leave the peer's cache line alone.
  std::uint64_t limit_ = 0;
};

}  // namespace monarch::transport
