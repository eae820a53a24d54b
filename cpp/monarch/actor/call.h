#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "monarch/wire/failure.h"
#include "monarch/wire/message.h"

namespace monarch::actor {

/// A reply is the answer of one rank, or the equal answers of neighbouring ranks.
struct Reply {
  std::uint32_t rank = 0;
  Status status = Status::value;
  Buffer body;
  bool printed = false;
  std::uint32_t count = 1;    // of the ranks, from `rank` on, that gave this same reply
  std::uint32_t earlier = 0;  // how many ranks had replied before
};

/// The recipients of one request are positions `begin` to `end` of a view.
struct Recipients {
  std::shared_ptr<const Members> members;
  Index begin = 0;
  Index end = 0;

  static Recipients all(std::shared_ptr<const Members> members) {
    const Index count = members->count();
    return {std::move(members), 0, count};
  }
  Index count() const { return end - begin; }
};

/// A call is something that was started and ends exactly once: a request's replies, or a stop,
/// which has none. `signal_of(id)` is notified at each change. Until it is done, it belongs to its
/// `Node`.
struct Call {
  CallId id = kNoCall;
  bool done = false;
  bool cancelled = false;
  bool awaited = false;  // a thread or a task is waiting for it now
  std::unique_ptr<Failure> failure;
  std::vector<Reply> replies;  // in order of arrival

  std::size_t replied() const {
    return replies.empty() ? 0 : replies.back().earlier + replies.back().count;
  }
};

}  // namespace monarch::actor
