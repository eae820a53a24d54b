#include "monarch/transport/ring.h"

#include <algorithm>

#include "monarch/base/error.h"

namespace monarch::transport {

io::Fd Ring::make_memory() { return io::make_memory("monarch-ring", sizeof(Shared)); }

Ring::Ring(const io::Fd& memory) : mapping_(memory, sizeof(Shared)) {}

void Ring::look_ahead(std::uint64_t limit) {
  if (limit - position_ > kCapacity) throw Error(Code::protocol, "a ring's cursors are corrupt");
  limit_ = limit;
}

std::size_t Ring::write(std::string_view bytes) {
  if (limit_ - position_ < bytes.size()) look_ahead(shared().read.load() + kCapacity);
  const std::size_t count = std::min<std::size_t>(bytes.size(), limit_ - position_);
  const std::size_t start = position_ % kCapacity;
  const std::size_t first = std::min(count, kCapacity - start);
  bytes.copy(shared().bytes.data() + start, first);
  bytes.copy(shared().bytes.data(), count - first, first);
  position_ += count;
  return count;
}

void Ring::publish() { shared().written.store(position_, std::memory_order_release); }

bool Ring::await_room() {
  shared().writer_waits.store(true);
  return shared().read.load() + kCapacity != position_;
}

std::size_t Ring::read(std::span<char> bytes) {
  if (limit_ - position_ < bytes.size()) look_ahead(shared().written.load());
  const std::size_t count = std::min<std::size_t>(bytes.size(), limit_ - position_);
  const std::size_t start = position_ % kCapacity;
  const std::size_t first = std::min(count, kCapacity - start);
  std::copy_n(shared().bytes.data() + start, first, bytes.data());
  std::copy_n(shared().bytes.data(), count - first, bytes.data() + first);
  position_ += count;
  return count;
}

bool Ring::release() {
  shared().read.store(position_);
  return shared().writer_waits.load() && shared().writer_waits.exchange(false);
}

}  // namespace monarch::transport
