#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "monarch/io/connection.h"
#include "monarch/transport/doorbell.h"
#include "monarch/transport/segment_pool.h"
#include "monarch/wire/message.h"

// A link is one direction between two procs of a host: a ring for the messages, and a socket for
// the descriptors of segments and for pokes, which wake the reader's I/O thread. Use both ends
// under their loop's mutex. They throw `Error` if the peer breaks the format.
namespace monarch::transport {

/// A preamble precedes each message in a ring. The route follows, and then an inline body.
struct Preamble {
  enum class Body : std::uint16_t {
    in_ring,
    known_segment,
    new_segment,    // its descriptor is on the socket
    shared_segment  // the same, and others get it too
  };

  Header header;
  std::uint64_t body_bytes = 0;
  std::uint32_t route_bytes = 0;
  Body body = Body::in_ring;
  std::uint16_t slot = 0;
};

/// A link writer is the sending end of a link.
class LinkWriter {
 public:
  /// A descriptor that is sent before the reader has its end of the link cannot be received, and
  /// takes up room that passing that end needs (see `kDescriptorRoomTimeout`). So the writers that
  /// share `early_descriptors` send only this many so early, and the others wait for their readers.
  static constexpr std::size_t kEarlyDescriptorsMax = 4;

  LinkWriter(io::EventLoop& loop, io::Fd socket, const io::Fd& ring, SegmentPool& pool,
             unsigned group, std::size_t& early_descriptors, std::function<void()> on_closed);
  LinkWriter(const LinkWriter&) = delete;
  LinkWriter& operator=(const LinkWriter&) = delete;
  ~LinkWriter() { early_descriptors_ -= sent_early_; }

  /// Never blocks: what the ring does not take waits here for `flush`.
  void send(Message message);
  void flush();
  bool flushed() const { return backlog_.empty() && held_slots_.empty() && connection_.flushed(); }
  /// As `Connection::failure`.
  const std::string& failure() const { return failure_.empty() ? connection_.failure() : failure_; }
  void poke();
  /// Has the reader unmap the segments that the pool has dropped, which would keep their pages.
  void retire_segments();
  /// Until it has the reader's doorbell, the writer pokes for every message.
  void set_doorbell(const io::Fd& memory) { doorbell_.emplace(memory); }

 private:
  struct Outgoing {
    Preamble preamble;
    Message message;
    std::size_t written = 0;
  };

  void lend_body(Outgoing& outgoing);
  void send_segment(std::uint32_t slot);
  void greeted_by_reader();
  bool write(Outgoing& outgoing);

  io::Connection connection_;
  std::shared_ptr<Ring> ring_;
  SegmentPool& pool_;
  unsigned group_;
  std::size_t& early_descriptors_;
  std::size_t sent_early_ = 0;
  bool has_reader_ = false;
  std::vector<std::uint32_t> held_slots_;  // whose descriptors wait for the reader
  std::string failure_;
  std::optional<Doorbell> doorbell_;
  std::deque<Outgoing> backlog_;
  std::map<std::uint32_t, std::uint64_t> known_serials_;  // what the reader maps, by slot
};

/// A link reader is the receiving end of a link.
class LinkReader {
 public:
  LinkReader(io::EventLoop& loop, io::Fd socket, const io::Fd& ring, std::function<void()> on_poke);

  /// Takes in pokes and descriptors. Call `receive` afterwards.
  void read_socket();
  /// The next whole message, if there is one.
  std::optional<Message> receive();
  /// Call after receiving. Returns true if the writer waits to hear of the room.
  bool release() { return ring_->release(); }

 private:
  bool fill(std::span<char> part, std::size_t start);
  void begin_message();
  bool borrow_body();

  io::Connection connection_;
  std::shared_ptr<Ring> ring_;
  std::deque<io::Fd> descriptors_;
  std::map<std::uint32_t, std::shared_ptr<io::Mapping>> segments_;
  Preamble preamble_;
  Message message_;
  std::size_t received_ = 0;  // of the current message
};

}  // namespace monarch::transport
