#pragma once

#include "monarch/bulk/pipe_connector.h"
#include "monarch/mesh/runtime.h"
#include "monarch/rdma/registry.h"
#include "monarch/rdma/ucx.h"

namespace monarch::rdma {

/// The settings say which routes a proc may use, and how it reaches other hosts.
struct Settings {
  Key key;
  std::string data_address;  // as the user gave it, or empty
  std::string host_address;  // at which the job reached this host, or empty
  Duration liveness_timeout{};
  std::optional<UcxLink::Fabrics> ucx;  // none if it is not to be tried
  bool allows_fallback = true;
};

/// This is the state that the owning and the using side of one proc have in common. Any thread.
class ProcState {
 public:
  ProcState(std::shared_ptr<Runtime> proc, Settings settings)
      : runtime(std::move(proc)), settings_(std::move(settings)) {}

  Settings settings() const {
    const std::scoped_lock lock(mutex_);
    return settings_;
  }
  /// For connections that are opened from now on.
  void configure(Settings settings) {
    const std::scoped_lock lock(mutex_);
    settings_ = std::move(settings);
  }
  bool is_near(const ProcId& proc) const { return runtime->lock()->context.is_near(proc.host); }
  void require_open() const {
    if (closing) throw Error(Code::unreachable, "the runtime has shut down");
  }

  const std::shared_ptr<Runtime> runtime;
  CompletionQueue completions;
  Registry registry{completions};
  std::optional<bulk::PipeConnector> connector;
  std::atomic<bool> closing = false;

 private:
  mutable std::mutex mutex_;
  Settings settings_;
};

}  // namespace monarch::rdma
