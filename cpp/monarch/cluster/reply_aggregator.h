#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "monarch/cluster/gateway_environment.h"

namespace monarch::cluster {

/// The aggregator merges the replies to casts on their way back. It only saves messages: a reply
/// that finds no aggregation, or a count that a repair has upset, costs a little time and nothing
/// else.
class ReplyAggregator {
 public:
  /// Replies wait no longer for the rest.
  static constexpr Duration kDelayMax = std::chrono::milliseconds(5);
  /// A larger reply travels alone.
  static constexpr std::size_t kReplyBytesMax = 16U << 10U;
  /// Replies that add up to this go on at once.
  static constexpr std::size_t kBatchBytes = 1U << 20U;
  /// Past this many calls, the oldest is forgotten.
  static constexpr std::size_t kCallsMax = 16384;

  /// Without a link, this is the caller's host.
  using PassOn =
      std::function<void(const std::optional<LinkId>&, ReplyBatch, std::vector<Receipt>)>;

  ReplyAggregator(GatewayEnvironment& environment, PassOn pass_on)
      : environment_(environment), pass_on_(std::move(pass_on)) {}

  /// `hosts` counts this one, if it has any `members_here`.
  void open(const CallKey& key, const std::optional<LinkId>& back, std::uint32_t hosts,
            std::uint32_t members_here);
  bool is_open(const CallKey& key) const { return aggregations_.contains(key); }
  /// From a member on this host. No run if its reply goes another way.
  void add_reply(const CallKey& key, std::optional<Run> run, Receipt receipt);
  void add(ReplyBatch replies, Receipt receipt);
  void tick(Instant now);

 private:
  struct Aggregation {
    std::uint64_t serial = 0;
    std::optional<LinkId> back;
    std::int64_t hosts = 0;  // still to come, as are the members
    std::int64_t members_here = 0;
    ReplyBatch batch;
    std::size_t batch_bytes = 0;
    std::vector<Receipt> receipts;
    Instant due = kNever;
  };

  void flush(Aggregation& aggregation);
  void close(CallKey key);

  GatewayEnvironment& environment_;
  PassOn pass_on_;
  std::map<CallKey, Aggregation> aggregations_;
  std::map<std::uint64_t, CallKey> by_age_;
  std::set<std::pair<Instant, CallKey>> by_due_;
  std::uint64_t last_serial_ = 0;
};

}  // namespace monarch::cluster
