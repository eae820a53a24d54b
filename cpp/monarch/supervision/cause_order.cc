#include "monarch/supervision/cause_order.h"

namespace monarch::supervision {

void CauseOrder::add(actor::Delivery notice) {
  held_.push_back({std::move(notice), environment_.now()});
}

void CauseOrder::doubt(HostId host, Duration duration) {
  doubted_[host] = environment_.now() + (is_sane(duration) ? duration : Duration(0));
}

void CauseOrder::hosts_lost(const HostLoss& loss) {
  std::erase_if(doubted_, [&](const auto& entry) { return loss.covers(entry.first); });
}

bool CauseOrder::holds_back() {
  std::erase_if(doubted_, [&](const auto& entry) { return entry.second <= environment_.now(); });
  for (const auto& [host, until] : doubted_) environment_.tick_by(until);
  return regrouping_ || !doubted_.empty();
}

std::optional<actor::Delivery> CauseOrder::take() {
  if (held_.empty()) return {};
  const Kind kind = held_.front().notice.message.header.kind;
  if (kind != Kind::finished && kind != Kind::returned && holds_back()) return {};
  const Instant due = held_.front().since + (dying_.empty() ? kWaitMin : kWaitMax);
  if (kind == Kind::failed && environment_.now() < due) {
    environment_.tick_by(due);
    return {};
  }
  actor::Delivery next = std::move(held_.front().notice);
  held_.pop_front();
  return next;
}

std::vector<actor::Delivery> CauseOrder::proc_lost(const ProcId& proc) {
  dying_.erase(proc);
  std::vector<actor::Delivery> its_own;
  std::erase_if(held_, [&](const Held& held) {
    if (held.notice.from == proc) its_own.push_back(held.notice);
    return held.notice.from == proc;
  });
  return its_own;
}

}  // namespace monarch::supervision
