#include "monarch/supervision/cause_order.h"

namespace monarch {

void CauseOrder::add(Delivery notice) { held_.push_back({std::move(notice), environment_.now()}); }

std::optional<Delivery> CauseOrder::take() {
  if (held_.empty()) return {};
  const Instant due = held_.front().since + (dying_.empty() ? kWaitMin : kWaitMax);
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
