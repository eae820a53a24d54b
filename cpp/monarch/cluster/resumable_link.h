#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "monarch/base/buffer.h"
#include "monarch/base/time.h"

namespace monarch::cluster {

/// A resumable link carries items between two hosts, each once, over any number of connections in
/// turn.
///
/// Items are cut into frames, and each frame is kept until the peer has counted it. Stream 0 goes
/// first and the others take turns, so a large item delays only those on its own stream.
class ResumableLink {
 public:
  static constexpr std::uint32_t kStreams = 16;
  static constexpr std::size_t kFrameBytes = 62U << 10U;  // four fill a batch of TLS
  static constexpr std::size_t kHeadBytesMax = 1U << 30U;

  struct Item {
    std::string head;
    Buffer body;
  };
  using Allocate = std::function<Buffer(std::size_t)>;
  using Write = std::function<void(std::string_view)>;

  void send(Item item, std::uint32_t stream);
  /// Queues a heartbeat, which passes all that waits. A later one replaces it.
  void beat(Duration age) { beat_ = age; }
  /// Writes one frame or beat. False if there is none.
  bool write_next(const Write& write);
  /// The peer has everything.
  bool idle() const { return waiting_.empty() && unconfirmed_.empty(); }

  /// Takes any piece of what the peer wrote, and returns the items that it completes. Throws
  /// `Error` if it makes no sense.
  std::vector<Item> read(std::string_view bytes, const Allocate& allocate);
  /// Returns the age that the last heartbeat carried, once.
  std::optional<Duration> take_age() { return std::exchange(age_, {}); }
  /// The peer is keeping a lot of memory for no reason, and should get a beat.
  bool owes_count() const { return uncounted_bytes_ >= kFrameBytes && partial_.empty(); }

  /// Starts on a new connection. Each side says how many frames it has `received`.
  void resume(std::uint64_t peer_received);
  std::uint64_t received() const { return received_; }

 private:
  struct Prefix {
    std::uint64_t received = 0;
    std::uint64_t body_bytes = 0;  // of the whole item. In a beat, the age
    std::uint64_t head_bytes = 0;
    std::uint32_t stream = 0;  // `kStreams` for a beat
    std::uint32_t size = 0;    // of what follows
  };
  struct Frame {
    std::shared_ptr<const Item> item;
    std::uint64_t offset = 0;  // in its head and body together
    std::uint32_t size = 0;
    std::uint32_t stream = 0;
  };
  struct Partial {
    Item item;
    std::uint64_t filled = 0;  // by whole frames
  };

  void cut_frame();
  void confirm(std::uint64_t count);
  void begin_frame(const Allocate& allocate);

  std::map<std::uint32_t, std::deque<Frame>> waiting_;  // each with the offset that it has reached
  std::uint32_t last_stream_ = 0;
  std::deque<Frame> unconfirmed_;
  std::uint64_t confirmed_ = 0;
  std::uint64_t written_ = 0;
  std::optional<Duration> beat_;

  Prefix prefix_;
  std::size_t frame_bytes_ = 0;  // read so far, with its prefix
  std::map<std::uint32_t, Partial> partial_;
  std::uint64_t received_ = 0;
  std::uint64_t uncounted_bytes_ = 0;
  std::optional<Duration> age_;
};

}  // namespace monarch::cluster
