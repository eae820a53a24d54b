// The owner of a buffer, against a user that says anything. ASan guards the buffer's bounds.

#include "invent.h"
#include "monarch/rdma/owner.h"

namespace monarch {
namespace {

class Script final : public bulk::Pipe {
 public:
  Script(Input& input, std::vector<std::uint64_t> ids)
      : Pipe(io::make_event()), input_(input), ids_(std::move(ids)) {}

  bool try_send(const bulk::Frame& frame) override {
    frame_.assign(frame.bytes);
    return true;
  }
  bool flush() override { return true; }
  std::optional<bulk::Frame> peek() override {
    if (input_.empty()) throw Error(Code::unreachable, "the input has ended");
    frame_ = input_.flag() ? pipe_request() : input_.piece(20);
    return bulk::Frame{0, frame_};
  }
  void pop() override {}

 private:
  void arm() override {}
  pollfd interest() const override { return {-1, 0, 0}; }
  void disarm(short /*events*/) override {}

  std::string pipe_request() {
    auto pipe_request = Inventor(input_).get<rdma::PipeRequest>();
    if (auto* start_copy = std::get_if<rdma::StartCopy>(&pipe_request))
      start_copy->deadline += rdma::clock_reading();
    if (auto* pin_request = std::get_if<rdma::PinRequest>(&pipe_request)) {
      for (rdma::Range& range : pin_request->ranges) range.id = ids_[range.id % ids_.size()];
    }
    return encode(pipe_request);
  }

  Input& input_;
  std::vector<std::uint64_t> ids_;
  std::string frame_;
};

}  // namespace

void fuzz(Input& input) {
  std::vector<char> open(13);
  std::vector<char> locked(13);
  rdma::ProcState state(nullptr, {});
  const auto add = [&](std::vector<char>& bytes, bool writable) {
    return state.registry.add({{bytes.data(), bytes.size(), {}}, writable});
  };
  const std::vector ids{add(open, true), add(locked, false), add(locked, true)};
  state.registry.drop(ids[2]);
  rdma::serve_pipe(state, std::make_unique<Script>(input, ids));
  MONARCH_CHECK(locked == std::vector<char>(13));
  for (const std::uint64_t id : ids) state.registry.drop(id);
  MONARCH_CHECK(state.registry.totals().bytes == 0);
}

}  // namespace monarch
