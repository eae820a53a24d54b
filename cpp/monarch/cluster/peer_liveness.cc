#include "monarch/cluster/peer_liveness.h"

#include <algorithm>
#include <cmath>

namespace monarch::cluster {
namespace {

using namespace std::chrono_literals;

constexpr Duration kRedialDelayMin = 10ms;
constexpr Duration kRedialDelayMax = 250ms;

}  // namespace

void PeerLiveness::connected(Instant now) {
  met_ = true;
  heard_ = now;
  dial_error_.reset();
  reason_.clear();
  redial_delay_ = {};
}

void PeerLiveness::disconnected(Instant now, std::string reason) {
  redial_at_ = now;
  reason_ = std::move(reason);
}

void PeerLiveness::dial_failed(Instant now, DialError dial_error, std::string reason) {
  dial_error_ = dial_error;
  reason_ = std::move(reason);
  // Nothing waits for a link that is nobody's way to anywhere.
  const Duration longest = duty_ == Duty::none ? timeouts_.redial() : kRedialDelayMax;
  redial_delay_ = std::min(std::max(2 * redial_delay_, kRedialDelayMin), longest);
  redial_at_ = now + redial_delay_;
}

void PeerLiveness::discount_pause(Duration pause, Instant now) {
  heard_ = std::min(heard_ + pause, now);
}

bool PeerLiveness::is_suspect(Instant now) const {
  return !may_open() && (dial_error_.has_value() || now - heard_ >= timeouts_.suspicion());
}

std::optional<std::string> PeerLiveness::failure_reason(Instant now) const {
  if (duty_ == Duty::none) return {};
  const std::string detail = reason_.empty() ? "" : ": " + reason_;
  if (dial_error_ == DialError::incompatible) return "cannot be used" + detail;
  const Duration silence = now - heard_;
  const double seconds = std::round(in_seconds(silence) * 10) / 10;
  if (is_attaching()) {
    if (silence < attach_timeout_) return {};
    return text("was not reached in ", seconds, " s (see mesh_attach_config_timeout)", detail);
  }
  if (dial_error_ == DialError::gone && !may_open()) return "has ended" + detail;
  if (silence <
      (met_ || duty_ == Duty::open ? timeouts_.failure_report() : timeouts_.first_answer()))
    return {};
  return text("has been silent for ", seconds, " s (see liveness_timeout)", detail);
}

bool PeerLiveness::take_beat(Instant now) {
  if (now < next_beat_) return false;
  // On a grid, so that one wake-up serves all links.
  next_beat_ = now + timeouts_.beat() - (now.time_since_epoch() % timeouts_.beat());
  return true;
}

}  // namespace monarch::cluster
