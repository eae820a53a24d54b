#pragma once

#include <optional>
#include <string>

#include "monarch/cluster/gateway_environment.h"

namespace monarch::cluster {

/// These time-outs say what each span of a peer's silence leads to, as fractions of
/// `liveness_timeout`.
///
/// A host that is cut off leaves before it is reported, so its procs are gone when their
/// replacements start. Each level of a silent subtree is dialled one `suspicion` after the last, so
/// four levels are reported within the time-out.
struct LivenessTimeouts {
  static constexpr std::uint32_t kLeaseBeats = 17;

  Duration timeout;

  Duration beat() const { return timeout / 20; }
  /// Traffic goes around the peer, and the hosts below it are dialled.
  Duration suspicion() const { return timeout / 7; }
  /// The connection is replaced, since TCP backs off for longer and longer.
  Duration redial() const { return timeout / 3; }
  /// A host leaves once the controller has been silent for this long, through any number of hosts.
  Duration lease() const { return kLeaseBeats * beat(); }
  /// The peer's parent reports it dead.
  Duration failure_report() const { return timeout * 18 / 20; }
  /// The time until a failure report about an adopted host that has not answered yet.
  Duration first_answer() const { return timeout / 2; }
};

/// This is the failure detector for the peer of one link. It tracks heartbeats and failed dials,
/// and says when the peer is suspect or is to be reported dead.
class PeerLiveness {
 public:
  /// A duty says whether this host is responsible for watching the peer.
  enum class Duty : std::uint8_t {
    none,    // another host watches it
    watch,   // it is a child
    open,    // the same, and its worker has yet to be told which host it is
    attach,  // the same, and its worker may not have been started yet
  };

  PeerLiveness(Instant now, Duration liveness_timeout, Duration attach_timeout = {})
      : timeouts_{liveness_timeout},
        attach_timeout_(attach_timeout),
        heard_(now),
        redial_at_(now) {}

  void assign(Duty duty) { duty_ = duty; }
  /// Says whether our greeting may give the peer's worker its place in the job.
  bool may_open() const { return !met_ && duty_ >= Duty::open; }
  bool may_have_procs() const { return duty_ != Duty::none && !may_open(); }
  bool has_met() const { return met_; }
  const LivenessTimeouts& timeouts() const { return timeouts_; }

  void connected(Instant now);
  void heard(Instant now) { heard_ = now; }
  void disconnected(Instant now, std::string reason);
  void dial_failed(Instant now, DialError dial_error, std::string reason);
  /// This process did not run for that long, which is not the peer's fault.
  void discount_pause(Duration pause, Instant now);

  Instant redial_at() const { return redial_at_; }
  bool is_stalled(Instant now) const { return now - heard_ >= timeouts_.redial(); }
  bool is_suspect(Instant now) const;
  /// Returns why the peer is to be reported dead, as words that follow "the host", or nothing.
  std::optional<std::string> failure_reason(Instant now) const;
  bool is_attaching() const { return !met_ && duty_ == Duty::attach; }
  /// Says whether a heartbeat is due, and if so, schedules the next.
  bool take_beat(Instant now);
  Instant next_beat() const { return next_beat_; }

 private:
  LivenessTimeouts timeouts_;
  Duration attach_timeout_;
  Duty duty_ = Duty::none;
  bool met_ = false;
  Instant heard_;
  Instant next_beat_;
  Instant redial_at_;
  Duration redial_delay_{};
  std::optional<DialError> dial_error_;  // of the last dial, if it failed
  std::string reason_;
};

}  // namespace monarch::cluster
