// A rank that sends and receives, against a peer that says anything. Each operation must end.

#include "invent.h"
#include "monarch/collective/group.h"

namespace monarch {
namespace {

using collective::Verb;

template <class T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

}  // namespace

void fuzz(Input& input) {
  constexpr Duration kTimeout = std::chrono::seconds(5);
  std::deque<std::vector<char>> memory;
  collective::Group group(0, 2, kTimeout);
  collective::Peers peer(1, 2);
  const std::vector<collective::Member> members{{"host", "a", group.local_address()},
                                                {"host", "b", peer.connector().local_address()}};
  group.join(members, {});
  peer.introduce(members, {});
  bulk::Pipe* pipe = nullptr;
  peer.waiter(collective::Use::point_to_point)
      .until(
          {}, [&] { return (pipe = peer.pipe(0, collective::Use::point_to_point)) != nullptr; },
          [] {});

  Inventor inventor(input);
  std::vector<collective::Group::Handle> operations;
  while (!input.empty()) {
    const auto size = inventor.below(4);
    if (input.flag()) {
      const std::vector<collective::Bytes> array{memory.emplace_back(size)};
      const Verb verb = input.flag() ? Verb::send : Verb::receive;
      operations.push_back(
          group.start({verb, {}, array, array, static_cast<int>(inventor.below(2))}));
      continue;
    }
    const std::string id = bytes_of(inventor.number());
    const std::string offer =
        id + bytes_of(std::int64_t{0}) + bytes_of(collective::Fingerprint{{}, size});
    const std::string frame =
        input.pick<std::string>({id, offer, input.piece(size), input.piece()});
    (void)pipe->try_send({inventor.below(8), frame});
  }
  peer.close();
  const auto last = group.start({Verb::receive, {}, {}, {{}}, 1, {}, 1, -1});
  MONARCH_CHECK(group.wait(last, Clock::now() + kTimeout));
  group.abort("is done");
  for (const auto& operation : operations) MONARCH_CHECK(operation->done);
}

}  // namespace monarch
