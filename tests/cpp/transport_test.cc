// Connections, rings, segments and links, with both ends in this process.

#include <gtest/gtest.h>
#include <unistd.h>

#include <condition_variable>
#include <fstream>
#include <future>
#include <thread>

#include "monarch/base/error.h"
#include "monarch/transport/local_network.h"
#include "samples.h"

namespace monarch::transport {
namespace {

constexpr std::size_t kSegment = SegmentPool::kBytesMin;

// A running loop. The test holds its mutex, except inside `until`.
class Looping : public testing::Test {
 protected:
  ~Looping() override {
    loop.stop();
    lock_.unlock();
    thread_.join();
  }

  bool until(const std::function<bool()>& ready) {
    return changed_.wait_for(lock_, kTestTimeout, ready);
  }

  io::EventLoop loop{[this] { changed_.notify_all(); }};

 private:
  std::condition_variable changed_;
  std::unique_lock<std::mutex> lock_{loop.mutex()};
  std::thread thread_{[this] { loop.run(); }};
};

using Timers = Looping;

TEST_F(Timers, TheEarliestRequestWinsAndADestroyedTimerIsSilent) {
  bool fired = false;
  std::optional<io::Timer> doomed(std::in_place, loop, [] { ADD_FAILURE(); });
  doomed->fire_by(Clock::now());
  io::Timer timer(loop, [&] { fired = true; });
  timer.fire_by(Clock::now() + std::chrono::hours(1));
  timer.fire_by(Clock::now());
  timer.fire_by(Clock::now() + std::chrono::hours(2));
  doomed.reset();
  EXPECT_TRUE(until([&] { return fired; }));
}

class Connections : public Looping {
 protected:
  std::pair<io::Fd, io::Fd> sockets = io::socket_pair();
  std::vector<io::Packet> received;
  io::Connection reader{loop, std::move(sockets.first), [this] {
                          while (auto packet = reader.receive())
                            received.push_back(std::move(*packet));
                        }};
};

TEST_F(Connections, PacketsArriveWholeAndInOrderWithTheirDescriptors) {
  io::Connection writer(loop, std::move(sockets.second), [] {});
  const std::vector<std::size_t> sizes{0, 1, 16376, 3'000'000, 0, 0, 70'000, 5};
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    io::Packet packet{sample_bytes(sizes[i], i), {}};
    while (packet.fds.size() < i % (io::kPacketFdsMax + 1)) {
      packet.fds.push_back(io::make_memory("test", i));
    }
    writer.send(std::move(packet));
  }
  EXPECT_FALSE(writer.flushed());
  ASSERT_TRUE(until([&] { return received.size() == sizes.size(); }));
  EXPECT_TRUE(writer.flushed());
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    EXPECT_TRUE(received[i].bytes == sample_bytes(sizes[i], i)) << i;
    EXPECT_EQ(received[i].fds.size(), i % (io::kPacketFdsMax + 1));
    for (const io::Fd& fd : received[i].fds) EXPECT_EQ(io::Mapping(fd, 0).size(), i);
  }
}

TEST_F(Connections, WholePacketsComeBeforeTheEndAndAPartialOneNever) {
  {
    io::Connection writer(loop, std::move(sockets.second), [] {});
    writer.send({"last words", {}});
    writer.send({sample_bytes(3'000'000, 0), {}});
  }
  ASSERT_TRUE(until([&] { return reader.closed(); }));
  ASSERT_EQ(received.size(), 1);
  EXPECT_EQ(received[0].bytes, "last words");
  reader.send({"to nobody", {}});
  EXPECT_TRUE(reader.flushed());
}

TEST_F(Connections, AnImpossiblePrefixClosesTheConnection) {
  const std::string prefix(8, '\xff');
  ASSERT_EQ(write(sockets.second.get(), prefix.data(), prefix.size()), 8);
  EXPECT_TRUE(until([&] { return reader.closed(); }));
  EXPECT_TRUE(received.empty());
}

class Rings : public testing::Test {
 protected:
  std::string read(std::size_t size) {
    std::string bytes(size, '\0');
    bytes.resize(reader.read(bytes));
    return bytes;
  }

  io::Fd memory = Ring::make_memory();
  Ring writer{memory};
  Ring reader{memory};
};

TEST_F(Rings, BytesShowOnlyOncePublishedAndWrapAround) {
  for (std::size_t round = 0; round < 8; ++round) {
    const std::string bytes = sample_bytes((Ring::kCapacity * 2 / 3) + round, round);
    ASSERT_EQ(writer.write(bytes), bytes.size());
    ASSERT_TRUE(read(1).empty());
    writer.publish();
    ASSERT_TRUE(read(Ring::kCapacity) == bytes);
    reader.release();
  }
}

TEST_F(Rings, AFullRingTakesNothingUntilTheReaderReleases) {
  EXPECT_EQ(writer.write(sample_bytes(Ring::kCapacity + 1, 0)), Ring::kCapacity);
  writer.publish();
  read(3);
  EXPECT_FALSE(writer.await_room());
  EXPECT_EQ(writer.write("hello"), 0);
  EXPECT_TRUE(reader.release());
  EXPECT_FALSE(reader.release());
  EXPECT_EQ(writer.write("hello"), 3);
}

TEST_F(Rings, TwoThreadsSeeOneStream) {
  const std::string sent = sample_bytes(Ring::kCapacity * 40, 1);
  std::thread writing([&] {
    for (std::string_view rest = sent; !rest.empty(); std::this_thread::yield()) {
      rest.remove_prefix(writer.write(rest.substr(0, 90'001)));
      writer.publish();
    }
  });
  std::string got;
  for (; got.size() < sent.size(); std::this_thread::yield()) {
    got += read(70'001);
    reader.release();
  }
  writing.join();
  EXPECT_TRUE(got == sent);
}

TEST_F(Rings, CorruptCursorsAreErrors) {
  const io::Mapping raw(memory, 0);
  std::fill_n(raw.data(), raw.size(), '\x55');
  EXPECT_THROW(read(1), Error);
  EXPECT_THROW(writer.write("x"), Error);
}

class Pools : public testing::Test {
 protected:
  // Empty if the pool refuses.
  Buffer take(std::size_t size, std::size_t bytes_max = SIZE_MAX) {
    auto allocation = pool.allocate(size, bytes_max, Instant());
    return allocation ? std::move(allocation->buffer) : Buffer();
  }
  // 0 for an empty buffer.
  std::uint64_t serial(const Buffer& buffer) const {
    const auto slot = buffer.segment();
    return slot ? pool.at(*slot).serial : 0;
  }

  SegmentPool pool;
};

TEST_F(Pools, ASegmentIsReusedOnlyAfterItsLastBufferIsDropped) {
  Buffer first = take(kSegment, kSegment);
  const std::uint64_t original = serial(first);
  Buffer copy = std::exchange(first, {});
  EXPECT_EQ(take(kSegment, kSegment).size(), 0);
  copy = {};
  EXPECT_EQ(serial(take(kSegment, kSegment)), original);
}

TEST_F(Pools, ASegmentWhoseBorrowerIsGoneIsNeverWrittenAgain) {
  auto ring = std::make_shared<Ring>(Ring::make_memory());
  const std::uint64_t original = serial(take(kSegment));
  pool.lend(0, ring);
  EXPECT_EQ(take(kSegment, kSegment).size(), 0);
  ring.reset();
  EXPECT_GT(serial(take(kSegment, kSegment)), original);
}

TEST_F(Pools, BytesAndSlotsAreBoundedAndFreeSegmentsMakeWay) {
  EXPECT_EQ(take(2 * kSegment, kSegment).size(), 0);
  std::vector<Buffer> held;
  while (held.size() < kSegmentsMax) held.push_back(take(kSegment));
  EXPECT_EQ(held.back().size(), kSegment);
  EXPECT_EQ(take(kSegment).size(), 0);
  held.resize(1);
  EXPECT_EQ(take(8 * kSegment, 8 * kSegment).size(), 0);
  EXPECT_EQ(take(8 * kSegment, 9 * kSegment).size(), 8 * kSegment);
}

TEST_F(Pools, TrimmingDropsOnlySegmentsThatAreFreeAndIdle) {
  const Instant later = Instant() + SegmentPool::kIdleTimeout;
  Buffer held = take(kSegment);
  *held.data() = 'x';
  EXPECT_TRUE(pool.trim(later));
  EXPECT_EQ(*held.data(), 'x');
  held = {};
  EXPECT_TRUE(pool.trim(later - Duration(1)));
  EXPECT_FALSE(pool.trim(later));
}

// Three procs' networks. Rank 0 sends.
class Links : public Looping {
 protected:
  static ProcId id(std::uint32_t rank) { return {HostId{1}, MeshId{2}, rank}; }

  class Proc final : public LocalNetwork::Listener {
   public:
    Proc(Links& test, std::uint32_t rank)
        : network(std::in_place, test.loop, id(rank), *this), test_(test), self_(id(rank)) {}

    void deliver(const ProcId& /*from*/, Message message) override {
      mail.push_back(std::move(message));
    }
    void dial(const ProcId& to, std::vector<io::Fd> link) override {
      test_.dials_.push_back({self_, to, std::move(link)});
      test_.agent_.fire_by(Clock::now());
    }
    void hung_up(const ProcId& /*peer*/) override {}
    void broken(const ProcId& /*peer*/, const std::string& reason) override {
      ADD_FAILURE() << reason;
    }

    std::optional<LocalNetwork> network;
    std::vector<Message> mail;

   private:
    Links& test_;
    ProcId self_;
  };

  // From the pool if it is large enough and `pool_bytes` allows.
  Buffer body(const std::string& bytes, std::size_t pool_bytes) {
    if (bytes.size() < kSegment) return Buffer::copy_of(bytes);
    auto pooled = procs[0].network->pool().allocate(bytes.size(), pool_bytes, Clock::now());
    if (!pooled) return Buffer::copy_of(bytes);
    bytes.copy(pooled->buffer.data(), bytes.size());
    return std::move(pooled->buffer);
  }
  // `kFirstToInbox` has the I/O thread deliver it.
  void send(std::uint32_t rank, Buffer body, std::uint16_t flags = kFirstToInbox,
            std::string route = {}) {
    procs[0].network->send(id(rank), {{.flags = flags}, std::move(route), std::move(body)});
  }
  bool has_mail(std::uint32_t rank, std::size_t count) {
    return until([&] { return procs.at(rank).mail.size() == count; });
  }
  bool pool_is_busy() { return !procs[0].network->pool().allocate(kSegment, kSegment, Instant()); }

  std::array<Proc, 3> procs{Proc(*this, 0), Proc(*this, 1), Proc(*this, 2)};

 private:
  struct Dial {
    ProcId from;
    ProcId to;
    std::vector<io::Fd> link;
  };

  std::deque<Dial> dials_;
  io::Timer agent_{loop, [this] {
                     for (; !dials_.empty(); dials_.pop_front()) {
                       Dial& dial = dials_.front();
                       auto& network = procs.at(dial.to.rank).network;
                       if (network) network->accept(dial.from, std::move(dial.link));
                     }
                   }};
};

TEST_F(Links, MessagesOfEverySizeKeepTheirOrder) {
  constexpr std::size_t kPoolBytes = 4 * Ring::kCapacity;
  constexpr std::size_t kFillsRing = Ring::kCapacity - sizeof(Preamble);
  const std::vector<std::size_t> sizes{0,
                                       1,
                                       kSegment - 1,
                                       kSegment,
                                       kFillsRing,
                                       kFillsRing + 1,
                                       0,
                                       kPoolBytes + 1,
                                       3 * Ring::kCapacity,
                                       100,
                                       2 * kSegment};
  // Later rounds find the link open and the segments known.
  for (std::size_t round = 0; round < 4; ++round) {
    const auto route = [&](std::size_t i) { return sample_bytes(i == 6 ? 300'000 : i * round, i); };
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      send(1, body(sample_bytes(sizes[i], i + round), round == 3 ? 0 : kPoolBytes), kFirstToInbox,
           route(i));
    }
    ASSERT_TRUE(has_mail(1, sizes.size()));
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      EXPECT_TRUE(procs[1].mail[i].route == route(i)) << i;
      EXPECT_TRUE(procs[1].mail[i].body.view() == sample_bytes(sizes[i], i + round)) << i;
    }
    EXPECT_TRUE(procs[0].network->flushed());
    procs[1].mail.clear();
  }
}

TEST_F(Links, ARequestWakesItsReceiverWithoutTheIoThread) {
  send(1, {});
  ASSERT_TRUE(has_mail(1, 1));
  Doorbell& doorbell = procs[1].network->doorbell();
  procs[1].network->drain();
  const Signal signal = signal_of(kRootInbox);
  auto woken = std::async(std::launch::async, [&, epoch = doorbell.epoch(signal)] {
    return doorbell.sleep(signal, epoch, Clock::now() + kTestTimeout);
  });
  send(1, {}, 0);
  EXPECT_TRUE(woken.get());
  procs[1].network->drain();
  EXPECT_EQ(procs[1].mail.size(), 2);
}

TEST_F(Links, ADeadWritersWholeMessagesArriveAndItsPartialOneDoesNot) {
  send(1, {});
  ASSERT_TRUE(has_mail(1, 1));
  send(1, body(sample_bytes(kSegment, 1), kSegment));
  send(1, body(sample_bytes(2 * Ring::kCapacity, 2), 0));
  procs[0].network.reset();
  procs[1].network->drop(id(0));
  ASSERT_EQ(procs[1].mail.size(), 2);
  EXPECT_TRUE(procs[1].mail[1].body.view() == sample_bytes(kSegment, 1));
}

TEST_F(Links, ASharedBodyIsEachReceiversOwnUntilAllHaveDroppedIt) {
  const std::string bytes = sample_bytes(kSegment, 3);
  Buffer shared = body(bytes, kSegment);
  send(1, shared, kFirstToInbox | kSharedBody);
  send(2, std::exchange(shared, {}), kFirstToInbox | kSharedBody);
  ASSERT_TRUE(has_mail(1, 1) && has_mail(2, 1));
  std::fill_n(procs[1].mail[0].body.data(), kSegment, 'x');
  EXPECT_TRUE(procs[2].mail[0].body.view() == bytes);
  procs[1].mail.clear();
  EXPECT_TRUE(pool_is_busy());
  procs[2].mail.clear();
  EXPECT_FALSE(pool_is_busy());
}

TEST_F(Links, AReaderUnmapsASegmentThatThePoolHasGivenBack) {
  const auto mapped = [] {
    std::ifstream maps("/proc/self/maps");
    return std::string(std::istreambuf_iterator(maps), {}).find("monarch-segment") !=
           std::string::npos;
  };
  send(1, body(sample_bytes(kSegment, 1), kSegment));
  ASSERT_TRUE(has_mail(1, 1));
  procs[1].mail.clear();
  EXPECT_TRUE(mapped());
  EXPECT_FALSE(procs[0].network->trim(Clock::now() + 2 * SegmentPool::kIdleTimeout));
  EXPECT_TRUE(until([&] { return !mapped(); }));
}

TEST_F(Links, ABodySentTwiceStaysIntactUntilBothAreDropped) {
  const std::string bytes = sample_bytes(kSegment, 4);
  Buffer twice = body(bytes, kSegment);
  send(1, twice, kFirstToInbox | kSharedBody);
  send(1, std::exchange(twice, {}), kFirstToInbox | kSharedBody);
  ASSERT_TRUE(has_mail(1, 2));
  procs[1].mail[0] = {};
  body(sample_bytes(kSegment, 5), kSegment);
  EXPECT_TRUE(procs[1].mail[1].body.view() == bytes);
}

}  // namespace
}  // namespace monarch::transport
