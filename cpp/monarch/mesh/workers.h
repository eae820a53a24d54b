#pragma once

#include <functional>
#include <map>
#include <string>

#include "monarch/io/event_loop.h"
#include "monarch/supervision/node.h"

namespace monarch {

/// This is the controller's side of the workers that it attaches. Use it under the runtime's lock.
class Workers {
 public:
  /// `host_program` is the path of `monarch-host`. In a proc it is empty, and nothing is attached.
  Workers(io::EventLoop& loop, supervision::Node& node, std::string host_program);

  /// Gives `count` hosts their place in the job, so that they can be used before their addresses
  /// are known. The first use starts the gateway. Either `attach` or `release` must follow.
  Members reserve(Index count, const control::GatewaySetup& setup);
  /// Gives reserved hosts their workers. It fills in which hosts the group has.
  void attach(const Members& hosts, control::Group group, const Key& key);
  /// Stops the procs that this process owns there, then releases the hosts. With `retire`, their
  /// workers exit.
  std::shared_ptr<actor::Call> end(const Members& hosts, bool retire, const std::string& reason);
  /// The hosts leave the job, and their procs end.
  void release(const Members& hosts, const Failure& why);

  /// One of these must answer each of the node's vacancies.
  void refill(HostIndex host, const std::string& address);
  void give_up(const Ranges& hosts, const Failure& why);

  /// For the controller's exit: hosts that have not answered after `timeout` are not waited for.
  void release_the_silent(Duration timeout);

  bool any() const { return !attached_.empty(); }
  /// Calls `then` when the agent of every host that has a worker has answered.
  void ask_all(const control::ToAgent& request, const std::function<void()>& then);

 private:
  void release_unanswered();
  void tell_gateway(const control::ToGateway& request) const;

  supervision::Node& node_;
  std::string host_program_;
  io::Timer exit_probe_timer_;
  std::vector<CallId> exit_probes_;
  HostIndex next_ = 1;
  std::map<HostIndex, actor::SendQueues::View> attached_;  // by the first host
};

}  // namespace monarch
