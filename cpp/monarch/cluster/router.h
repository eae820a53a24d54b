#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "monarch/cluster/neighbours.h"

namespace monarch::cluster {

/// The router gets content to any set of hosts, at least once and in any order, for as long as they
/// live.
///
/// Each host on the way splits the set among its neighbours, and keeps each part until that
/// neighbour reports it done. If the neighbour dies or is suspect, the part takes another way.
class Router final : private Neighbours::Listener {
 public:
  struct RoutedContent {
    std::shared_ptr<const Content> content;
    Buffer body;
    Receipt receipt;
  };
  class Listener {
   public:
    virtual ~Listener() = default;
    /// Must pass it on to the rest of its scope. May throw `Error` if it makes no sense.
    virtual void arrived(const LinkId& from, const ForwardRequest& forward_request,
                         RoutedContent routed) = 0;
    virtual void report_failure(FailureReport failure_report) = 0;
    virtual void hosts_died(const HostsDead& death, std::uint32_t epoch) = 0;
  };

  Router(GatewayEnvironment& environment, Listener& listener, HostId job, HostIncarnation self,
         Duration liveness_timeout)
      : listener_(listener), neighbours_(environment, *this, job, self, liveness_timeout) {}

  /// `action` runs in the first `settle` after the receipt has been dropped.
  Receipt receipt(std::function<void()> action);
  /// Sends along the tree. This host is left out.
  void send(const Ranges& hosts, const RoutedContent& routed);
  /// Sends from one worker to others, whose traffic should not pass the controller: straight to a
  /// single host, and else to the tops of their trees.
  void send_across(const Ranges& hosts, const RoutedContent& routed);
  /// Sends to `host`, starting on the link by which its cast came.
  void send_back(const LinkId& link, HostIndex host, const RoutedContent& routed);
  /// Sends what the last event has made due. Call it after each event.
  void run_pending();

  Neighbours& neighbours() { return neighbours_; }
  const Neighbours& neighbours() const { return neighbours_; }
  std::size_t unfinished() const { return forwards_.size(); }

 private:
  struct PendingForward {
    Ranges hosts;
    RoutedContent routed;
    std::optional<LinkId> link;  // none while there is no way
  };

  void forward_requested(const LinkId& from, ForwardRequest forward_request, Content content,
                         Buffer body) override;
  void done(std::uint64_t forward_id) override { forwards_.erase(forward_id); }
  void report_failure(FailureReport failure_report) override {
    listener_.report_failure(std::move(failure_report));
  }
  void hosts_died(const HostsDead& death, std::uint32_t epoch) override {
    listener_.hosts_died(death, epoch);
  }
  void routes_changed() override;

  Ranges others(const Ranges& hosts) const;
  std::vector<PendingForward> split(const Ranges& hosts, const RoutedContent& routed) const;
  void hand_on(PendingForward pending, bool retraces = false);

  Listener& listener_;
  std::shared_ptr<std::vector<std::function<void()>>> due_ =
      std::make_shared<std::vector<std::function<void()>>>();
  Neighbours neighbours_;
  std::map<std::uint64_t, PendingForward> forwards_;  // by forward id
  std::uint64_t last_forward_id_ = 0;
};

}  // namespace monarch::cluster
