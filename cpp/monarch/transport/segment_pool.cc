#include "monarch/transport/segment_pool.h"

#include <algorithm>
#include <bit>

#include "monarch/base/error.h"

namespace monarch::transport {

std::optional<SegmentPool::Allocation> SegmentPool::allocate(std::size_t size,
                                                             std::size_t bytes_max, Instant now) {
  for (std::uint32_t slot = 0; slot < slots_.size(); ++slot) {
    if (!slots_[slot]) continue;
    const std::size_t capacity = slots_[slot]->mapping->size();
    if (size <= capacity && capacity / 2 <= size && is_free(slot)) {
      if (!slots_[slot]->spoiled) return Allocation{hand_out(slot, size, now), nullptr};
      drop(slot);
    }
  }
  // Rounded up, so that messages of nearly equal size share segments.
  const std::size_t step = std::bit_floor(std::max(size, kBytesMin)) / 8;
  const std::size_t capacity = (size + step - 1) / step * step;
  const auto slot = make_room(capacity, bytes_max);
  if (!slot) return {};
  auto segment = std::make_unique<Segment>();
  try {
    segment->memory = io::make_memory("monarch-segment", capacity);
    segment->mapping = std::make_shared<io::Mapping>(segment->memory, capacity);
  } catch (const Error&) {
    return {};
  }
  segment->serial = ++last_serial_;
  segment->in_use_here = std::make_shared<std::atomic<bool>>();
  bytes_ += capacity;
  slots_[*slot] = std::move(segment);
  return Allocation{hand_out(*slot, size, now), slots_[*slot]->mapping};
}

std::optional<std::uint32_t> SegmentPool::make_room(std::size_t capacity, std::size_t bytes_max) {
  if (capacity > bytes_max) return {};
  for (std::uint32_t victim = 0;; ++victim) {
    const auto empty = static_cast<std::uint32_t>(
        std::ranges::find_if(slots_, [](const auto& slot) { return !slot; }) - slots_.begin());
    if (empty < kSegmentsMax && bytes_ + capacity <= bytes_max) {
      if (empty == slots_.size()) slots_.emplace_back();
      return empty;
    }
    while (victim < slots_.size() && !(slots_[victim] && is_free(victim))) ++victim;
    if (victim == slots_.size()) return {};
    drop(victim);
  }
}

Buffer SegmentPool::hand_out(std::uint32_t slot, std::size_t size, Instant now) {
  Segment& segment = *slots_[slot];
  segment.last_used = now;
  segment.in_use_here->store(true);
  auto release = [mapping = segment.mapping, in_use = segment.in_use_here](char*) {
    in_use->store(false);
  };
  return {{segment.mapping->data(), std::move(release)}, size, slot};
}

const SegmentPool::Segment& SegmentPool::at(std::uint32_t slot) const { return *slots_.at(slot); }

void SegmentPool::lend(std::uint32_t slot, const std::shared_ptr<const Ring>& ring) {
  ring->segment_use(slot).store(SegmentUse::held);
  slots_.at(slot)->borrowers.push_back(ring);
}

bool SegmentPool::is_free(std::uint32_t slot) {
  Segment& segment = *slots_[slot];
  if (segment.in_use_here->load()) return false;
  std::erase_if(segment.borrowers, [&](const std::weak_ptr<const Ring>& borrower) {
    const auto ring = borrower.lock();
    // A link can also end while its reader lives and keeps what it was sent.
    const SegmentUse segment_use = ring ? ring->segment_use(slot).load() : SegmentUse::spoiled;
    segment.spoiled |= segment_use == SegmentUse::spoiled;
    return segment_use != SegmentUse::held;
  });
  return segment.borrowers.empty();
}

void SegmentPool::drop(std::uint32_t slot) {
  const auto segment = std::move(slots_[slot]);
  bytes_ -= segment->mapping->size();
  // A reader may not get round to unmapping it for a while.
  if (!segment->spoiled) io::discard_memory(segment->memory, segment->mapping->size());
}

bool SegmentPool::trim(Instant now) {
  for (std::uint32_t slot = 0; slot < slots_.size(); ++slot) {
    if (slots_[slot] && now - slots_[slot]->last_used >= kIdleTimeout && is_free(slot)) drop(slot);
  }
  return bytes_ != 0;
}

}  // namespace monarch::transport
