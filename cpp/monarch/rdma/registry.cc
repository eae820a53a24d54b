#include "monarch/rdma/registry.h"

#include "monarch/base/error.h"
#include "monarch/io/process.h"

namespace monarch::rdma {

void Registry::Pin::check() const {
  if (entry_->dropped) throw Error(Code::invalid_argument, "the buffer has been dropped");
  for (const Guard& guard : entry_->guards) {
    if (guard.holds()) continue;
    throw Error(Code::invalid_argument,
                "the owner has resized or moved the storage of the buffer's "
                "tensor since it was registered");
  }
}

std::uint64_t Registry::add(Region region) {
  auto entry = std::make_unique<Entry>();
  static_cast<Region&>(*entry) = std::move(region);
  const std::uint64_t id = entry->id = io::random_number();
  const std::scoped_lock lock(mutex_);
  bytes_ += entry->memory.size;
  entries_.emplace(id, std::move(entry));
  return id;
}

Registry::Pin Registry::pin(const Range& range, bool writes) {
  std::unique_lock lock(mutex_);
  write_ended_.wait(lock, [this] {
    return write_deadlines_.empty() || *write_deadlines_.begin() > clock_reading();
  });
  const auto found = entries_.find(range.id);
  if (found == entries_.end()) {
    throw Error(Code::invalid_argument, "the buffer has been dropped, or its proc was restarted");
  }
  Entry& entry = *found->second;
  const std::size_t size = entry.memory.size;
  if (range.offset > size || range.size > size - range.offset) {
    throw Error(Code::invalid_argument, range.size, " bytes at offset ", range.offset,
                " are outside the buffer of ", size);
  }
  if (writes && !entry.writable) throw Error(Code::invalid_argument, "the buffer is read-only");
  ++entry.pins;
  lock.unlock();
  Pin pin;
  pin.memory_ = entry.memory.part(range.offset, range.size);
  pin.entry_.reset(&entry, [this](Entry* unpinned) {
    const std::scoped_lock held(mutex_);
    --unpinned->pins;
    release_if_unused(*unpinned);
  });
  pin.check();
  return pin;
}

std::shared_ptr<void> Registry::announce_write(Duration deadline) {
  std::unique_lock lock(mutex_);
  const auto announced = write_deadlines_.insert(deadline);
  lock.unlock();
  return {this, [this, announced](void*) {
            const std::scoped_lock held(mutex_);
            write_deadlines_.erase(announced);
            write_ended_.notify_all();
          }};
}

void Registry::drop(std::uint64_t id) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(id);
  if (found == entries_.end()) return;
  found->second->dropped = true;
  release_if_unused(*found->second);
}

void Registry::release_if_unused(Entry& entry) {
  if (!entry.dropped || entry.pins != 0) return;
  bytes_ -= entry.memory.size;
  completions_.release(entry.token);
  entries_.erase(entries_.find(entry.id));
}

bool Registry::is_released(std::uint64_t id) {
  const std::scoped_lock lock(mutex_);
  return !entries_.contains(id);
}

void Registry::close() {
  const std::scoped_lock lock(mutex_);
  for (auto next = entries_.begin(); next != entries_.end();) {
    Entry& entry = *(next++)->second;
    entry.dropped = true;
    entry.pins += entry.pins != 0 ? 1 : 0;
    release_if_unused(entry);
  }
}

Registry::Totals Registry::totals() {
  const std::scoped_lock lock(mutex_);
  return {entries_.size(), bytes_};
}

}  // namespace monarch::rdma
