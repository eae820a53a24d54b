#include "monarch/cluster/resumable_link.h"

#include <algorithm>

#include "monarch/base/error.h"

namespace monarch::cluster {
namespace {

// Calls `use` with the parts of an item's head and body that `size` bytes at `offset` fall on.
template <class Item, class Use>
void for_parts(Item& item, std::uint64_t offset, std::size_t size, Use use) {
  const std::size_t in_head =
      offset < item.head.size() ? std::min(size, item.head.size() - offset) : 0;
  if (in_head != 0) use(item.head.data() + offset, in_head);
  if (in_head != size)
    use(item.body.data() + (offset + in_head - item.head.size()), size - in_head);
}

}  // namespace

void ResumableLink::send(Item item, std::uint32_t stream) {
  waiting_[stream].push_back({std::make_shared<const Item>(std::move(item)), 0, 0, stream});
}

void ResumableLink::cut_frame() {
  auto stream = waiting_.begin();
  if (stream->first != 0) {
    stream = waiting_.upper_bound(last_stream_);
    if (stream == waiting_.end()) stream = waiting_.begin();
    last_stream_ = stream->first;
  }
  Frame& next = stream->second.front();
  const std::uint64_t rest = next.item->head.size() + next.item->body.size() - next.offset;
  next.size = static_cast<std::uint32_t>(std::min<std::uint64_t>(rest, kFrameBytes));
  unconfirmed_.push_back(next);
  next.offset += next.size;
  if (next.size == rest) stream->second.pop_front();
  if (stream->second.empty()) waiting_.erase(stream);
}

bool ResumableLink::write_next(const Write& write) {
  const auto write_prefix = [&](const Prefix& prefix) {
    write({reinterpret_cast<const char*>(&prefix), sizeof prefix});
    uncounted_bytes_ = 0;
  };
  if (const auto age = std::exchange(beat_, {})) {
    write_prefix({received_, static_cast<std::uint64_t>(age->count()), 0, kStreams});
    return true;
  }
  if (written_ == confirmed_ + unconfirmed_.size()) {
    if (waiting_.empty()) return false;
    cut_frame();
  }
  const Frame& frame = unconfirmed_[written_++ - confirmed_];
  const Item& item = *frame.item;
  write_prefix({received_, item.body.size(), item.head.size(), frame.stream, frame.size});
  for_parts(item, frame.offset, frame.size,
            [&](const char* bytes, std::size_t size) { write({bytes, size}); });
  return true;
}

void ResumableLink::confirm(std::uint64_t count) {
  if (count < confirmed_ || count - confirmed_ > unconfirmed_.size()) {
    throw Error(Code::protocol, "it has counted ", count, " frames after ", confirmed_);
  }
  for (; confirmed_ < count; ++confirmed_) unconfirmed_.pop_front();
  written_ = std::max(written_, confirmed_);
}

void ResumableLink::resume(std::uint64_t peer_received) {
  confirm(peer_received);
  written_ = confirmed_;
  frame_bytes_ = 0;
}

void ResumableLink::begin_frame(const Allocate& allocate) {
  confirm(prefix_.received);
  if (prefix_.stream == kStreams && prefix_.size == 0) {
    age_ = Duration(prefix_.body_bytes >> 62U == 0 ? prefix_.body_bytes : 0);
    return;
  }
  if (prefix_.stream >= kStreams || prefix_.size > kFrameBytes ||
      prefix_.head_bytes > kHeadBytesMax || prefix_.body_bytes > std::uint64_t{PTRDIFF_MAX} / 2) {
    throw Error(Code::protocol, "a frame has an invalid prefix");
  }
  if (!partial_.contains(prefix_.stream)) {
    partial_[prefix_.stream].item.body = allocate(prefix_.body_bytes);
  }
  auto& [item, filled] = partial_.at(prefix_.stream);
  if (item.body.size() != prefix_.body_bytes ||
      filled + prefix_.size > prefix_.head_bytes + prefix_.body_bytes ||
      (filled > item.head.size() ? item.head.size() != prefix_.head_bytes
                                 : filled > prefix_.head_bytes)) {
    throw Error(Code::protocol, "a frame does not fit its item");
  }
  item.head.resize(std::min(prefix_.head_bytes, filled + prefix_.size));
}

std::vector<ResumableLink::Item> ResumableLink::read(std::string_view bytes,
                                                     const Allocate& allocate) {
  const auto take = [&](char* space, std::size_t size) {
    const std::size_t taken = bytes.copy(space, size);
    bytes.remove_prefix(taken);
    frame_bytes_ += taken;
  };
  std::vector<Item> whole;
  while (!bytes.empty()) {
    if (frame_bytes_ < sizeof prefix_) {
      take(reinterpret_cast<char*>(&prefix_) + frame_bytes_, sizeof prefix_ - frame_bytes_);
      if (frame_bytes_ < sizeof prefix_) break;
      begin_frame(allocate);
    }
    if (prefix_.stream != kStreams) {
      Partial& partial = partial_.at(prefix_.stream);
      const std::size_t done = frame_bytes_ - sizeof prefix_;
      for_parts(partial.item, partial.filled + done, prefix_.size - done, take);
      if (frame_bytes_ < sizeof prefix_ + prefix_.size) break;
      ++received_;
      uncounted_bytes_ += prefix_.size;
      partial.filled += prefix_.size;
      if (partial.filled == prefix_.head_bytes + prefix_.body_bytes) {
        whole.push_back(std::move(partial_.extract(prefix_.stream).mapped().item));
      }
    }
    frame_bytes_ = 0;
  }
  return whole;
}

}  // namespace monarch::cluster
