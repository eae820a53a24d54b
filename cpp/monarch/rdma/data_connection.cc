#include "monarch/rdma/data_connection.h"

#include <cstring>

namespace monarch::rdma {
namespace {

// The size of a UCX message, and of what is staged for a GPU at once.
constexpr std::size_t kPieceBytes = 4U << 20U;

template <class Action>
void in_pieces(const device::Span& whole, std::size_t piece_bytes, Action action) {
  for (std::size_t at = 0; at < whole.size; at += piece_bytes) {
    action(whole.part(at, std::min(piece_bytes, whole.size - at)));
  }
}

}  // namespace

void await(const device::Fence& fence, const Check& check) {
  while (!fence.passed()) {
    check();
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
}

void DataConnection::send_frame(std::string_view bytes, const Check& check) {
  if (bytes.size() > bulk::kFrameBytesMax) throw Error(Code::protocol, "a request is too long");
  waiter_.until(pipes_, [&] { return pipe_->try_send({0, bytes}); }, check);
}

void DataConnection::flush(const Check& check) {
  waiter_.until(pipes_, [&] { return pipe_->flush(); }, check);
}

std::string_view DataConnection::next_frame(const Check& check) {
  std::optional<bulk::Frame> frame;
  const auto has_frame = [&] {
    frame = pipe_->peek();
    if (!frame) (void)pipe_->flush();
    return frame.has_value();
  };
  waiter_.until(pipes_, has_frame, check);
  return frame->bytes;
}

void DataConnection::require_open() {
  waiter_.poll_once(pipes_, [&] { return pipe_->peek().has_value(); });
}

// Host memory in place of a GPU's that the route cannot take.
device::Span DataConnection::stage(const device::Span& piece, bool by_ucx) {
  if (!piece.gpu || (by_ucx && ucx->takes(piece))) return piece;
  if (!pinned_) pinned_ = device::allocate_pinned(*piece.gpu, kPieceBytes);
  return {pinned_.get(), piece.size, {}};
}

void DataConnection::by_way_of_ucx(decltype(&UcxLink::send) method, const device::Span& piece,
                                   const Check& check) {
  const auto call = [&] {
    (*ucx.*method)(piece, [&] {
      check();
      require_open();
    });
  };
  if (piece.gpu) {
    device::with_current(*piece.gpu, call);
  } else {
    call();
  }
}

void DataConnection::send(const device::Span& from, bool by_ucx, const Check& check) {
  in_pieces(from, kPieceBytes, [&](const device::Span& piece) {
    check();
    const device::Span staged = stage(piece, by_ucx);
    if (staged.data != piece.data) device::copy(staged, piece);
    if (by_ucx) return by_way_of_ucx(&UcxLink::send, staged, check);
    in_pieces(staged, bulk::kFrameBytesMax,
              [&](const device::Span& frame) { send_frame({frame.data, frame.size}, check); });
  });
}

void DataConnection::receive(const device::Span& to, bool by_ucx, const Check& check) {
  in_pieces(to, kPieceBytes, [&](const device::Span& piece) {
    const device::Span staged = stage(piece, by_ucx);
    if (by_ucx) {
      check();
      by_way_of_ucx(&UcxLink::receive, staged, check);
    } else {
      in_pieces(staged, bulk::kFrameBytesMax, [&](const device::Span& frame) {
        const std::string_view bytes = next_frame(check);
        if (bytes.size() != frame.size) throw Error(Code::protocol, "the peer sent another size");
        check();
        std::memcpy(frame.data, bytes.data(), frame.size);
        pipe_->pop();
      });
    }
    if (staged.data == piece.data) return;
    check();
    device::copy(piece, staged);
  });
}

}  // namespace monarch::rdma
