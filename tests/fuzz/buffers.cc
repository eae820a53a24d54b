// The owner of a buffer, against a user that says anything. ASan guards the buffer's bounds.

#include "invent.h"
#include "monarch/rdma/owner.h"

namespace monarch {
namespace {

class Script final : public bulk::Pipe {
 public:
  Script(Input& input, std::vector<std::uint64_t> ids)
      : Pipe(make_event()), input_(input), ids_(std::move(ids)) {}

  bool try_send(const bulk::Frame& frame) override {
    frame_.assign(frame.bytes);
    return true;
  }
  bool flush() override { return true; }
  std::optional<bulk::Frame> peek() override {
    if (input_.empty()) throw Error(Code::unreachable, "the input has ended");
    frame_ = input_.flag() ? turn() : input_.piece(20);
    return bulk::Frame{0, frame_};
  }
  void pop() override {}

 private:
  void arm() override {}
  pollfd interest() const override { return {-1, 0, 0}; }
  void disarm(short /*events*/) override {}

  std::string turn() {
    auto turn = Inventor(input_).get<rdma::Turn>();
    if (auto* move = std::get_if<rdma::Move>(&turn)) move->deadline += rdma::clock_reading();
    if (auto* ask = std::get_if<rdma::Ask>(&turn)) {
      for (rdma::Range& range : ask->ranges) range.id = ids_[range.id % ids_.size()];
    }
    return encode(turn);
  }

  Input& input_;
  std::vector<std::uint64_t> ids_;
  std::string frame_;
};

}  // namespace

void fuzz(Input& input) {
  std::vector<char> open(13);
  std::vector<char> locked(13);
  rdma::Site site(nullptr, {});
  const auto add = [&](std::vector<char>& bytes, bool writable) {
    return site.registry.add({{bytes.data(), bytes.size(), {}}, writable});
  };
  const std::vector ids{add(open, true), add(locked, false), add(locked, true)};
  site.registry.drop(ids[2]);
  rdma::serve_pipe(site, std::make_unique<Script>(input, ids));
  MONARCH_CHECK(locked == std::vector<char>(13));
  for (const std::uint64_t id : ids) site.registry.drop(id);
  MONARCH_CHECK(site.registry.totals().bytes == 0);
}

}  // namespace monarch
