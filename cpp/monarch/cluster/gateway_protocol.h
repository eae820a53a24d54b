#pragma once

#include <deque>
#include <map>
#include <set>

#include "monarch/cluster/agent_proxy.h"
#include "monarch/cluster/reply_aggregator.h"
#include "monarch/cluster/sequencing.h"

namespace monarch::cluster {

/// This is all the protocol state of one gateway. It has no threads, clock or I/O of its own: the
/// real gateway and the simulator run this same code.
///
/// It turns its procs' messages into envelopes and back, and does across hosts what an agent does
/// on one: a proc hears of the end of each that it has dealt with, after that one's last message,
/// and nothing that it sent before it heard reaches a replacement.
class GatewayProtocol final : private Router::Listener {
 public:
  GatewayProtocol(GatewayEnvironment& environment, HostId job, HostIncarnation self,
                  Duration liveness_timeout);

  /// From a proc of this host. Throws `Error` if it is malformed.
  void receive(const ProcId& from, Message message);
  void proc_dying(const ProcId& proc);
  void proc_lost(const ProcId& proc, const Failure& why);
  /// Ends this host's part in the job, or from the controller's host, the whole job.
  void end(const Failure& why);
  void tick();
  /// Call after each event, also those for `neighbours` and `agent_proxy`.
  void run_pending() { router_.run_pending(); }

  Neighbours& neighbours() { return router_.neighbours(); }
  AgentProxy& agent_proxy() { return agent_proxy_; }
  /// Nothing is on its way, as far as this host knows.
  bool at_rest() const {
    return router_.unfinished() == 0 && sequencer_.empty() && !reorder_buffer_.holds_any();
  }
  /// Grows with every message that passes.
  std::uint64_t activity() const { return activity_; }

 private:
  struct AggregatedReply {
    ProcId to;
    Message reply;
    std::weak_ptr<void> under_way;
  };
  /// A proc of this host that has used the gateway, or been sent something through it.
  struct Local {
    std::set<ProcId> peers;  // on other hosts. Those that it has only cast to are not listed
    Ranges hosts;            // of all of them
    std::deque<std::uint32_t> unheard_spares;  // the epochs before those deaths
    std::deque<AggregatedReply> aggregated;
    bool stopping = false;
  };

  void arrived(const LinkId& from, const ForwardRequest& forward_request,
               Router::RoutedContent routed) override;
  void report_failure(FailureReport failure_report) override;
  void hosts_died(const HostsDead& death, std::uint32_t epoch) override;

  HostIndex place(const ProcId& proc) const;
  Local& local(const ProcId& proc);
  void send(const ProcId& from, const ProcId& to, Message message);
  bool aggregate(const ProcId& from, const ProcId& to, const Message& reply);
  void post(const ProcId& from, std::optional<FarEnd> to, const Ranges& hosts, Message message);
  void open_aggregation(const Envelope& envelope, const std::optional<LinkId>& back,
                        const Ranges& hosts);
  void pass_on(const std::optional<LinkId>& back, ReplyBatch replies,
               std::vector<Receipt> receipts);
  void deliver(const Envelope& envelope, const Buffer& body);
  void deliver(const ReplyBatch& replies);
  void deliver_news(const ProcId& from, const Message& news);
  void hand_over(const ProcId& from, const ProcId& to, Message message);
  void tell_of(const ProcId& proc, const HostsDead& death);

  GatewayEnvironment& environment_;
  HostIncarnation incarnation_;
  ProcId self_;
  Router router_;
  AgentProxy agent_proxy_;
  Sequencer sequencer_;
  ReorderBuffer reorder_buffer_;
  ReplyAggregator aggregator_;
  std::map<ProcId, Local> locals_;
  /// A proc elsewhere, and one here whose restart it has yet to acknowledge.
  std::multiset<std::pair<ProcId, ProcId>> unheard_;
  std::uint64_t activity_ = 0;
};

}  // namespace monarch::cluster
