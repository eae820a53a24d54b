#pragma once

#include "monarch/bulk/waiter.h"
#include "monarch/rdma/protocol.h"
#include "monarch/rdma/ucx.h"
#include "monarch/wire/codec.h"

namespace monarch::rdma {

/// Ends a wait or a copy by throwing.
using Check = std::function<void()>;

/// Blocks until a GPU has passed the fence.
void await(const device::Fence& fence, const Check& check);

/// A data connection is one end of a pipe between a buffer's owner and its user, and the thread
/// that blocks on it. After it has thrown, it can only be destroyed.
class DataConnection {
 public:
  explicit DataConnection(std::unique_ptr<bulk::Pipe> pipe)
      : pipe_(std::move(pipe)), pipes_{pipe_.get()} {}

  template <class T>
  void send_message(const T& message, const Check& check) {
    send_frame(encode(message), check);
    flush(check);
  }
  template <class T>
  T receive_message(const Check& check) {
    T message = decode<T>(next_frame(check));
    pipe_->pop();
    return message;
  }

  /// By UCX, or else in frames. `check` runs before each write to `to`.
  void send(const device::Span& from, bool by_ucx, const Check& check);
  void receive(const device::Span& to, bool by_ucx, const Check& check);
  /// Throws if the peer has closed its end.
  void require_open();
  int peer_pid() const { return pipe_->peer_pid(); }

  std::optional<UcxLink> ucx;

 private:
  void send_frame(std::string_view bytes, const Check& check);
  std::string_view next_frame(const Check& check);
  void flush(const Check& check);
  void by_way_of_ucx(decltype(&UcxLink::send) method, const device::Span& piece,
                     const Check& check);
  device::Span stage(const device::Span& piece, bool by_ucx);

  std::unique_ptr<bulk::Pipe> pipe_;
  std::vector<bulk::Pipe*> pipes_;
  bulk::Waiter waiter_;
  std::shared_ptr<char> pinned_;
};

}  // namespace monarch::rdma
