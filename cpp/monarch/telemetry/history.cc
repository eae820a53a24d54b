#include "monarch/telemetry/history.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <bit>

#include "monarch/base/error.h"

namespace monarch::telemetry {
namespace {

using Words = std::array<std::uint64_t, sizeof(Event) / sizeof(std::uint64_t)>;

// A reader takes a slot only if its mark is the event's index plus 1, before and after it copies.
struct Slot {
  std::atomic<std::uint64_t> mark;
  std::array<std::atomic<std::uint64_t>, Words().size()> words;
};
static_assert(sizeof(Slot) == 128);

struct EventBuffer {
  alignas(sizeof(Slot)) std::atomic<std::uint64_t> count;
  alignas(sizeof(Slot)) std::array<Slot, kEventsMax> slots;
};

std::atomic<bool> is_open;
std::atomic<bool> is_on = true;

// Any thread may be recording at any time, so its addresses stay, and only what is there changes.
EventBuffer* map_buffer(void* place, int memory) {
  const int flags = (memory == -1 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED) |
                    (place == nullptr ? 0 : MAP_FIXED);
  void* mapped = mmap(place, sizeof(EventBuffer), PROT_READ | PROT_WRITE, flags, memory, 0);
  or_throw(mapped == MAP_FAILED ? -1 : 0, "map the history");
  return static_cast<EventBuffer*>(mapped);
}

EventBuffer& own_buffer() {
  static EventBuffer* const buffer = [] {
    pthread_atfork(nullptr, nullptr, [] { is_open = false; });
    return map_buffer(nullptr, -1);
  }();
  return *buffer;
}

EventBuffer& buffer_in(const io::Mapping& mapping) {
  return *reinterpret_cast<EventBuffer*>(mapping.data());
}

}  // namespace

Event& Event::named(std::string_view own, std::string_view owner) {
  owner_size = static_cast<std::uint8_t>(owner.copy(name.data(), name.size() / 2));
  own.copy(name.data() + owner_size, name.size() - owner_size);
  return *this;
}

io::Fd open_history() {
  io::Fd memory = io::make_memory("monarch-history", sizeof(EventBuffer));
  map_buffer(&own_buffer(), memory.get());
  is_open = true;
  return memory;
}

void close_history() {
  if (is_open.exchange(false)) map_buffer(&own_buffer(), -1);
}

void keep_history(bool on) { is_on = on; }

bool keeps_history() { return is_on && is_open; }

void record(const Event& event) {
  if (!keeps_history()) return;
  EventBuffer& buffer = own_buffer();
  const std::uint64_t index = buffer.count.fetch_add(1, std::memory_order_relaxed);
  Slot& slot = buffer.slots[index % kEventsMax];
  slot.mark.store(0, std::memory_order_relaxed);
  const auto words = std::bit_cast<Words>(event);
  for (std::size_t i = 0; i < words.size(); ++i) {
    slot.words[i].store(words[i], std::memory_order_release);
  }
  slot.mark.store(index + 1, std::memory_order_release);
  __builtin_prefetch(&buffer.slots[(index + 1) % kEventsMax], 1);
}

History::History(const io::Fd& memory) : mapping_(memory, sizeof(EventBuffer)) {}

std::uint64_t History::count() const { return buffer_in(mapping_).count; }

std::string History::read(std::uint64_t first, std::uint64_t end) const {
  std::string bytes;
  first = std::clamp(first, end - std::min(end, kEventsMax), end);
  bytes.reserve((end - first) * sizeof(Event));
  for (std::uint64_t index = first; index < end; ++index) {
    const Slot& slot = buffer_in(mapping_).slots[index % kEventsMax];
    if (slot.mark != index + 1) continue;
    Words words{};
    std::ranges::copy(slot.words, words.begin());
    if (slot.mark == index + 1) bytes.append(reinterpret_cast<char*>(words.data()), sizeof words);
  }
  return bytes;
}

}  // namespace monarch::telemetry
