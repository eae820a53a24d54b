// The three framings: links between hosts, packets on a Unix socket, and messages in a ring.

#include <sys/socket.h>

#include "invent.h"
#include "monarch/cluster/resumable_link.h"
#include "monarch/transport/link.h"

namespace monarch {
namespace {

constexpr std::size_t kBodyBytesMax = 1U << 20U;

void between_hosts(Input& input) {
  Inventor invent(input);
  cluster::ResumableLink link;
  const auto allocate = [](std::size_t size) {
    if (size > kBodyBytesMax) throw Error(Code::system, "out of memory");
    return Buffer::allocate(size);
  };
  while (!input.empty()) {
    switch (invent.below(5)) {
      case 0:
        link.resume(invent.number());
        break;
      case 1:
        link.send({invent.get<std::string>(), {}}, invent.below(cluster::ResumableLink::kStreams));
        link.write_next([](std::string_view) {});
        break;
      case 2: {
        std::string prefix = encode(invent.number()) + encode(invent.number());
        prefix += encode(invent.number()) + encode(invent.get<Ranges::Span>());
        link.read(prefix, allocate);
        break;
      }
      default:
        link.read(input.piece(), allocate);
    }
  }
}

void packets(Input& input) {
  io::EventLoop loop;
  auto [ours, theirs] = io::socket_pair();
  io::Connection connection(loop, std::move(ours), [] {});
  while (!input.empty()) {
    const std::string bytes = input.piece();
    send(theirs.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    while (connection.receive()) {
    }
  }
}

void ring(Input& input) {
  Inventor invent(input);
  io::EventLoop loop;
  const io::Fd memory = transport::Ring::make_memory();
  auto [ours, theirs] = io::socket_pair();
  io::Connection writers_socket(loop, std::move(theirs), [] {});
  transport::Ring writer(memory);
  transport::LinkReader reader(loop, std::move(ours), memory, [] {});
  while (!input.empty()) {
    const transport::Preamble preamble{
        invent.get<Header>(), invent.number() % kBodyBytesMax, invent.get<std::uint32_t>(),
        invent.get<transport::Preamble::Body>(), invent.get<std::uint16_t>()};
    writer.write({reinterpret_cast<const char*>(&preamble), sizeof preamble});
    writer.write(std::string(preamble.route_bytes % 256, 'r'));
    writer.write(std::string(
        preamble.body == transport::Preamble::Body::in_ring ? preamble.body_bytes % 256 : 0, 'b'));
    writer.publish();
    if (invent.get<bool>()) {
      io::Packet segment;
      segment.fds.push_back(io::make_memory("segment", 1 + invent.below(64)));
      writers_socket.send(std::move(segment));
    }
    reader.read_socket();
    while (const auto message = reader.receive()) Buffer::copy_of(message->body.view());
  }
}

}  // namespace

void fuzz(Input& input) {
  accepts([&] { input.pick({between_hosts, between_hosts, packets, ring})(input); });
}

}  // namespace monarch
