#pragma once

#include <deque>
#include <map>
#include <memory>

#include "monarch/actor/environment.h"

namespace monarch {

/// Flow control. A lane holds this proc's requests to one inbox, in order, and lets out no more
/// than `mailbox_bytes` and one message beyond what the inbox has read.
class Lanes {
 public:
  /// Stands for a body in the queues. The lanes of one cast share it, as they do the body.
  using Charge = std::shared_ptr<void>;

  explicit Lanes(Surroundings& around) : around_(around) {}

  static std::uint64_t cost(const Message& message);

  /// Sends or queues. `charge` starts empty and is passed again for each receiver of one body.
  void send(const Address& to, Message message, Charge& charge);
  void credit(const Address& from, std::uint64_t mark);
  /// Sends everything queued, without credit, so that a stop cannot overtake it.
  void flush(const Address& to);
  /// The same for every inbox of a proc, or with no argument, everywhere.
  void flush_all(const std::optional<ProcId>& proc = {});
  /// True if the call was still queued, and so will never arrive.
  bool withdraw(const Address& to, CallId call);
  void close(const Address& to);
  /// Returns how many one-way messages are not known to have been read.
  std::uint64_t close_all(const ProcId& proc);

  void call_ended(const Address& to, CallId call, bool answered);
  /// How many calls are unanswered.
  std::int64_t calls(const Address& to) const;
  bool is_open(const Address& to) const { return lanes_.contains(to); }
  bool has_queue(const Address& to) const;
  /// Grows as the inbox reads.
  std::uint64_t progress(const Address& to) const;
  std::uint64_t queued_bytes() const { return queued_bytes_; }

 private:
  struct Queued {
    Message message;
    Charge charge;
  };
  struct Lane {
    std::uint64_t sent = 0;  // these three count cost since the lane opened
    std::uint64_t marked = 0;
    std::uint64_t read = 0;
    std::int64_t calls = 0;
    std::uint64_t unconfirmed = 0;  // one-way messages since the last reply that proves them read
    CallId last_call = kNoCall;     // the newest call when the last of those was sent
    CallId newest_call = kNoCall;
    std::deque<Queued> queue;
  };

  bool has_credit(const Lane& lane) const;
  void transmit(const Address& to, Lane& lane, Message message);
  Message dequeue(Lane& lane, const std::deque<Queued>::iterator& entry);

  Surroundings& around_;
  std::uint64_t queued_bytes_ = 0;
  std::map<Address, Lane> lanes_;
};

}  // namespace monarch
