#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "monarch/base/buffer.h"
#include "monarch/base/time.h"
#include "monarch/transport/ring.h"

namespace monarch::transport {

/// A segment pool holds shared memory for large messages. Segments are kept for reuse because
/// touching new pages costs several times as much as the copy itself. Needs outside locking, except
/// that buffers may be dropped anywhere.
class SegmentPool {
 public:
  /// Smaller bodies are cheaper to copy through a ring.
  static constexpr std::size_t kBytesMin = 64U << 10U;
  /// A segment that has been free for this long is given back.
  static constexpr Duration kIdleTimeout = std::chrono::seconds(10);

  struct Segment {
    io::Fd memory;
    std::shared_ptr<io::Mapping> mapping;
    std::uint64_t serial = 0;  // tells the segments apart that have had the same slot
    std::shared_ptr<std::atomic<bool>> in_use_here;
    std::vector<std::weak_ptr<const Ring>> borrowers;  // expired when the peer has died
    Instant last_used;
    bool spoiled = false;
  };
  struct Allocation {
    Buffer buffer;
    std::shared_ptr<io::Mapping> untouched;  // if new: populate it, outside the lock
  };

  /// Empty if the pool cannot stay within `bytes_max`: the caller then uses the heap.
  std::optional<Allocation> allocate(std::size_t size, std::size_t bytes_max, Instant now);
  const Segment& at(std::uint32_t slot) const;
  bool holds(std::uint32_t slot, std::uint64_t serial) const {
    return slots_.at(slot) && slots_[slot]->serial == serial;
  }
  /// Keeps the segment from reuse until the reader of `ring` has returned it or died.
  void lend(std::uint32_t slot, const std::shared_ptr<const Ring>& ring);
  /// Drops idle segments. Returns true if any remain.
  bool trim(Instant now);

 private:
  bool is_free(std::uint32_t slot);
  void drop(std::uint32_t slot);
  std::optional<std::uint32_t> make_room(std::size_t capacity, std::size_t bytes_max);
  Buffer hand_out(std::uint32_t slot, std::size_t size, Instant now);

  std::vector<std::unique_ptr<Segment>> slots_;
  std::size_t bytes_ = 0;
  std::uint64_t last_serial_ = 0;
};

}  // namespace monarch::transport
