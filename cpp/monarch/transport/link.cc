#include "monarch/transport/link.h"

#include "monarch/base/error.h"
#include "monarch/io/process.h"

namespace monarch::transport {
namespace {

static_assert(std::has_unique_object_representations_v<Preamble>, "padding would be sent");

// What the receiving thread waits on. Empty if the message is the I/O thread's business.
std::optional<Signal> awaited_as(const Header& header) {
  if ((static_cast<std::uint64_t>(header.call) & kUnawaitedCall) != 0) return {};
  if (header.kind == Kind::reply) return signal_of(header.call);
  if (header.kind != Kind::request || (header.flags & kFirstToInbox) != 0) return {};
  return signal_of(header.inbox);
}

}  // namespace

LinkWriter::LinkWriter(io::EventLoop& loop, io::Fd socket, const io::Fd& ring, SegmentPool& pool,
                       unsigned group, std::size_t& early_descriptors,
                       std::function<void()> on_closed)
    : connection_(loop, std::move(socket),
                  [this, on_closed = std::move(on_closed)] {
                    while (connection_.receive()) greeted_by_reader();
                    if (connection_.closed()) on_closed();
                  }),
      ring_(std::make_shared<Ring>(ring)),
      pool_(pool),
      group_(group),
      early_descriptors_(early_descriptors) {}

void LinkWriter::greeted_by_reader() {
  has_reader_ = true;
  early_descriptors_ -= std::exchange(sent_early_, 0);
  try {
    for (const std::uint32_t slot : std::exchange(held_slots_, {})) send_segment(slot);
  } catch (const Error&) {
    failure_ = "has run out of descriptors (see ulimit -n)";
    connection_.close();
  }
}

// Throws if this process is out of descriptors. A segment that waits here counts as held, and so
// stays in its slot.
void LinkWriter::send_segment(std::uint32_t slot) {
  if (!has_reader_ && (early_descriptors_ >= kEarlyDescriptorsMax || !held_slots_.empty())) {
    return held_slots_.push_back(slot);
  }
  io::Packet packet;
  packet.fds.push_back(pool_.at(slot).memory.duplicate());
  connection_.send(std::move(packet));
  if (has_reader_) return;
  ++sent_early_;
  ++early_descriptors_;
}

void LinkWriter::send(Message message) {
  Outgoing outgoing{{.header = message.header,
                     .body_bytes = message.body.size(),
                     .route_bytes = static_cast<std::uint32_t>(message.route.size())},
                    std::move(message)};
  lend_body(outgoing);
  outgoing.preamble.header.flags &= ~kSharedBody;
  if (!backlog_.empty() || !write(outgoing)) backlog_.push_back(std::move(outgoing));
}

void LinkWriter::lend_body(Outgoing& outgoing) {
  const auto slot = outgoing.message.body.segment();
  // A segment's use is a flag, not a count, so a second copy of one body goes through the ring.
  if (!slot || ring_->segment_use(*slot).load() == SegmentUse::held) return;
  Preamble& preamble = outgoing.preamble;
  const SegmentPool::Segment& segment = pool_.at(*slot);
  const bool shared = (preamble.header.flags & kSharedBody) != 0;
  if (!shared && known_serials_[*slot] == segment.serial) {
    preamble.body = Preamble::Body::known_segment;
  } else {
    try {
      send_segment(*slot);
    } catch (const Error&) {
      return;  // out of descriptors: the body goes through the ring
    }
    preamble.body = shared ? Preamble::Body::shared_segment : Preamble::Body::new_segment;
    if (!shared) {
      known_serials_[*slot] = segment.serial;
      ring_->retired(*slot).store(false);
    }
  }
  preamble.slot = static_cast<std::uint16_t>(*slot);
  pool_.lend(*slot, ring_);
  outgoing.message.body = {};
}

// Writes as much of the message as the ring takes, and returns true once it is all there.
bool LinkWriter::write(Outgoing& outgoing) {
  const std::array<std::string_view, 3> parts{
      std::string_view(reinterpret_cast<const char*>(&outgoing.preamble), sizeof(Preamble)),
      outgoing.message.route, outgoing.message.body.view()};
  std::size_t end = 0;
  for (const std::string_view part : parts) {
    end += part.size();
    while (outgoing.written < end) {
      outgoing.written += ring_->write(part.substr(part.size() - (end - outgoing.written)));
      if (outgoing.written == end) break;
      ring_->publish();
      poke();
      if (!ring_->await_room()) return false;
    }
  }
  ring_->publish();
  if (doorbell_) doorbell_->announce(group_);
  if (!doorbell_ || doorbell_->wake_if_awaited(awaited_as(outgoing.preamble.header))) poke();
  return true;
}

void LinkWriter::flush() {
  while (!backlog_.empty() && write(backlog_.front())) backlog_.pop_front();
}

void LinkWriter::retire_segments() {
  const auto retires = [this](const auto& known) {
    if (pool_.holds(known.first, known.second)) return false;
    ring_->retired(known.first).store(true);
    return true;
  };
  if (std::erase_if(known_serials_, retires) != 0) poke();
}

void LinkWriter::poke() {
  if (ring_->needs_poke()) connection_.send({});
}

LinkReader::LinkReader(io::EventLoop& loop, io::Fd socket, const io::Fd& ring,
                       std::function<void()> on_poke)
    : connection_(loop, std::move(socket), std::move(on_poke)),
      ring_(std::make_shared<Ring>(ring)) {
  connection_.send({});  // tells the writer that descriptors can now be received
}

void LinkReader::read_socket() {
  while (auto packet = connection_.receive()) {
    for (io::Fd& fd : packet->fds) descriptors_.push_back(std::move(fd));
  }
  if (!connection_.failure().empty()) {
    throw Error(Code::system, "the receiver ", connection_.failure());
  }
  ring_->accept_poke();
  std::erase_if(segments_, [this](const auto& kept) { return ring_->retired(kept.first).load(); });
}

// Continues to fill the part of the message that begins `start` bytes into it.
bool LinkReader::fill(std::span<char> part, std::size_t start) {
  if (received_ - start < part.size()) received_ += ring_->read(part.subspan(received_ - start));
  return received_ - start >= part.size();
}

void LinkReader::begin_message() {
  const Header& header = preamble_.header;
  if (header.kind > Kind::last || header.status > Status::last ||
      preamble_.route_bytes > kRouteBytesMax || preamble_.body > Preamble::Body::shared_segment ||
      preamble_.slot >= kSegmentsMax || preamble_.body_bytes > std::uint64_t{PTRDIFF_MAX}) {
    throw Error(Code::protocol, "a message has an invalid header");
  }
  message_.header = header;
  message_.route.resize(preamble_.route_bytes);
  if (preamble_.body == Preamble::Body::in_ring) {
    message_.body = Buffer::allocate(preamble_.body_bytes);
  }
}

bool LinkReader::borrow_body() {
  const std::uint32_t slot = preamble_.slot;
  std::shared_ptr<io::Mapping> mapping = segments_[slot];
  if (preamble_.body != Preamble::Body::known_segment) {
    if (descriptors_.empty()) return false;  // it is on its way to the I/O thread
    const bool shared = preamble_.body == Preamble::Body::shared_segment;
    mapping = std::make_shared<io::Mapping>(
        descriptors_.front(), preamble_.body_bytes,
        shared ? io::Mapping::Mode::copy_on_write : io::Mapping::Mode::shared);
    descriptors_.pop_front();
    if (!shared) segments_[slot] = mapping;
  }
  if (!mapping || mapping->size() < preamble_.body_bytes) {
    throw Error(Code::protocol, "a message lies outside its segment");
  }
  auto give_back = [mapping, slot, ring = ring_, forks = io::fork_count(),
                    depth = io::fork_depth()](char*) {
    if (io::fork_depth() != depth) return;  // the parent may still be using it
    ring->segment_use(slot).store(io::fork_count() == forks ? SegmentUse::none
                                                            : SegmentUse::spoiled);
  };
  message_.body = {{mapping->data(), std::move(give_back)}, preamble_.body_bytes};
  return true;
}

std::optional<Message> LinkReader::receive() {
  if (received_ < sizeof(Preamble)) {
    if (!fill({reinterpret_cast<char*>(&preamble_), sizeof(Preamble)}, 0)) return {};
    begin_message();
  }
  if (!fill(message_.route, sizeof(Preamble))) return {};
  const bool whole = preamble_.body == Preamble::Body::in_ring
                         ? fill({message_.body.data(), message_.body.size()},
                                sizeof(Preamble) + preamble_.route_bytes)
                         : borrow_body();
  if (!whole) return {};
  received_ = 0;
  return std::exchange(message_, {});
}

}  // namespace monarch::transport
