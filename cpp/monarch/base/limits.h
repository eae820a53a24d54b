#pragma once

#include <cstdint>

#include "monarch/base/fields.h"
#include "monarch/base/time.h"

namespace monarch {

/// The limits are the bounds that users can set. Each comment says what happens at the bound.
struct Limits {
  /// A send of a larger message fails.
  std::uint64_t message_bytes_max = 10ULL << 30U;
  /// Unread bytes from one proc in one inbox. Further messages queue in the sender.
  std::uint64_t mailbox_bytes = 16ULL << 20U;
  /// Bytes queued in a sender. Sends to full inboxes wait.
  std::uint64_t send_queue_bytes = 1ULL << 30U;
  /// Shared memory for large messages. Past it, they are copied through the rings instead.
  std::uint64_t segment_pool_bytes = 4ULL << 30U;
  /// A send that has waited this long without progress fails.
  Duration send_timeout = std::chrono::minutes(5);
  /// Time for the first proc of a mesh to report in, then for each next. The rest are killed.
  Duration first_proc_timeout = std::chrono::seconds(30);
  Duration next_proc_timeout = std::chrono::seconds(30);
  /// Calls to an actor that nobody has spawned by then fail.
  Duration actor_spawn_timeout = std::chrono::seconds(30);
  /// A stopping actor is abandoned, with the rest of its mail.
  Duration stop_timeout = std::chrono::seconds(10);
  /// An actor that is still cleaning up fails.
  Duration cleanup_timeout = std::chrono::seconds(3);
  /// A proc whose actors have stopped is killed.
  Duration exit_timeout = std::chrono::seconds(10);
  /// A proc that is still saving after a pre-emption signal is killed.
  Duration preemption_grace = std::chrono::seconds(25);

  MONARCH_FIELDS(message_bytes_max, mailbox_bytes, send_queue_bytes, segment_pool_bytes,
                 send_timeout, first_proc_timeout, next_proc_timeout, actor_spawn_timeout,
                 stop_timeout, cleanup_timeout, exit_timeout, preemption_grace)
};

}  // namespace monarch
