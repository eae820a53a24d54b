#include "monarch/base/error.h"
#include "monarch/quorum/coordinator.h"

namespace monarch::quorum {
namespace {

// The pause after the second failure in a row, which doubles with each further one.
constexpr Duration kLinkBackoffLeast = std::chrono::milliseconds(250);
constexpr std::uint32_t kLinkBackoffDoublingsMax = 4;
// One end of a link is left out at this failure in a row, if not before.
constexpr std::uint32_t kLinkFailuresMax = 6;
constexpr std::uint32_t kHoldOutDoublingsMax = 3;

}  // namespace

void Coordinator::link_failed(const std::string& failure) {
  if (!outage_) outage_ = {.since = now_};
  Outage& outage = *outage_;
  const auto members = in_phase(Phase::member);
  for (const Replica* member : members) {
    for (const Report& report : member->reports) {
      if (!report.lost_peer || *report.lost_peer >= members.size()) continue;
      const Replica* peer = members[*report.lost_peer];
      if (peer != member) ++outage.complaints[std::minmax(member->id, peer->id)];
    }
  }
  const bool has_lasted = ++outage.failures >= kLinkFailuresMax ||
                          now_ - outage.since >= policy_.progress_timeout ||
                          setbacks_ >= policy_.max_restarts;
  if (outage.failures > 1 && has_lasted && leave_one_end_out(outage, failure)) {
    outage = {.since = outage.since};  // there may be another bad link
    setbacks_ = 0;
    return;
  }
  note(Cause::link, failure);
  count_setback();
  if (outage.failures > 1) {
    retry_at_ =
        now_ + kLinkBackoffLeast * (1 << std::min(outage.failures - 2, kLinkBackoffDoublingsMax));
  }
}

// A rank that gives up closes its pipes, so some complaints name links that are well. The bad one
// is named in every attempt, and so most often.
bool Coordinator::leave_one_end_out(Outage& outage, const std::string& failure) {
  std::erase_if(outage.complaints, [&](const auto& entry) {
    return find(entry.first.first) == nullptr || find(entry.first.second) == nullptr;
  });
  if (outage.complaints.empty()) return false;
  const auto worst = std::ranges::max_element(outage.complaints, {},
                                              [](const auto& entry) { return entry.second; });
  // The end with more complaints goes, since its host may have other bad links.
  const auto blame = [&](const Replica* end) {
    std::uint64_t count = 0;
    for (const auto& [ends, complaints] : outage.complaints) {
      if (ends.first == end->id || ends.second == end->id) count += complaints;
    }
    return std::pair(count, end->index);
  };
  Replica* kept = &replicas_.at(worst->first.first);
  Replica* dropped = &replicas_.at(worst->first.second);
  if (blame(kept) > blame(dropped)) std::swap(kept, dropped);
  leave_out(*dropped, *kept, failure);
  return true;
}

void Coordinator::leave_out(Replica& replica, const Replica& other_end,
                            const std::string& failure) {
  const std::uint32_t doublings = std::min(slots_[replica.index].left_out++, kHoldOutDoublingsMax);
  tell(replica, {.act = Act::evict,
                 .step = trained_steps(),
                 .cause = Cause::link,
                 .text = text("its link to replica ", other_end.index,
                              " kept failing, so it is left out: ", failure),
                 .hold_out = policy_.startup_timeout * (1 << doublings)});
  remove(replica, false);
}

}  // namespace monarch::quorum
