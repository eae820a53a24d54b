#include "monarch/supervision/cause_order.h"

#include <algorithm>

namespace monarch {

void CauseOrder::add(Delivery notice) { held_.push_back({std::move(notice), environment_.now()}); }

void CauseOrder::suspect(const ProcId& proc) {
  if (proc.mesh == kGatewayMesh) {
    host_suspect_until_ = environment_.now() + kWaitMax;
  } else {
    dying_.insert(proc);
  }
}

std::optional<Delivery> CauseOrder::take() {
  if (held_.empty()) return {};
  const Instant due = std::clamp(dying_.empty() ? host_suspect_until_ : kNever,
                                 held_.front().since + kWaitMin, held_.front().since + kWaitMax);
  if (held_.front().notice.message.header.kind == Kind::failed && environment_.now() < due) {
    environment_.tick_by(due);
    return {};
  }
  Delivery next = std::move(held_.front().notice);
  held_.pop_front();
  return next;
}

std::vector<Delivery> CauseOrder::proc_lost(const ProcId& proc) {
  dying_.erase(proc);
  std::vector<Delivery> its_own;
  std::erase_if(held_, [&](const Held& held) {
    if (held.notice.from == proc) its_own.push_back(held.notice);
    return held.notice.from == proc;
  });
  return its_own;
}

}  // namespace monarch
