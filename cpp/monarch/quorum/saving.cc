#include <cmath>

#include "monarch/base/error.h"
#include "monarch/quorum/coordinator.h"

namespace monarch::quorum {
namespace {

// A checkpoint that has failed is given to so many other members before it is given up.
constexpr std::uint32_t kSaveRetriesMax = 2;
// A write may be idle for this many times as long as any before it that has succeeded.
constexpr int kSaveMargin = 3;
// Each time-out in a row doubles that time, since storage may be only slow.
constexpr std::uint32_t kSaveDoublingsMax = 2;

}  // namespace

bool Coordinator::is_save_due(Step step) const {
  if (!policy_.checkpoints || saver_ != 0) return false;
  const Step every = policy_.checkpoint_every;
  const bool is_time = every > 0 ? step / every > saving_ / every : now_ >= save_due_;
  return (is_time || saving_ < save_by_) && next_saver() != nullptr;
}

Coordinator::Replica* Coordinator::next_saver() const {
  Replica* best = nullptr;
  // The last ones first, since the leader may have other duties.
  const auto& members = by_phase_[std::size_t(Phase::member)];
  // NOLINTNEXTLINE(modernize-loop-convert): clang 14 cannot compile views::reverse
  for (auto each = members.rbegin(); each != members.rend(); ++each) {
    Replica* member = *each;
    if (member->save) continue;
    if (member->failed_saves == 0) return member;
    if (best == nullptr || member->failed_saves < best->failed_saves) best = member;
  }
  return best;
}

void Coordinator::save() {
  save_wanted_ = false;
  Replica* saver = next_saver();
  if (saver == nullptr) return;
  saver->save = {.step = step_};
  saver_ = saver->id;
  saving_ = step_;
  save_due_ = now_ + policy_.checkpoint_interval;
  tell(*saver, {.act = Act::save, .step = step_});
}

void Coordinator::saved(ReplicaId id, const std::string& error) {
  has_news_ = true;
  Replica* writer = find(id);
  if (writer == nullptr || !writer->save) return;
  const Save save = *std::exchange(writer->save, {});
  if (!error.empty()) {
    if (id == saver_) give_up_save(*writer, error);  // else its time-out has been reported
    return;
  }
  if (id == saver_) saver_ = 0;
  saved_ = std::max(saved_, save.step);
  saving_ = std::max(saving_, saved_);
  longest_save_idle_ = std::max(longest_save_idle_, std::min(save.idle, save_allowance()));
  writer->failed_saves = save_retries_ = save_timeouts_ = 0;
}

Duration Coordinator::save_allowance() const {
  return std::max(policy_.startup_timeout, kSaveMargin * longest_save_idle_) *
         (1 << std::min(save_timeouts_, kSaveDoublingsMax));
}

// A writer that is overdue stays a member, since it trains as well as any. It gets no other
// checkpoint until it has ended, and if it succeeds after all, that counts.
void Coordinator::time_save(Replica& writer, Save& save, Duration elapsed) {
  save.idle += elapsed;
  if (writer.id != saver_ || save.idle <= save_allowance()) return;
  ++save_timeouts_;
  give_up_save(writer, text("replica ", writer.index, " made no progress with it for ",
                            std::floor(10 * in_seconds(save.idle)) / 10,
                            " s. If the storage is only slow, raise startup_timeout"));
}

void Coordinator::give_up_save(Replica& writer, const std::string& why) {
  note(Cause::checkpoint, text("the checkpoint of step ", saving_, " was not saved: ", why));
  saver_ = 0;
  ++writer.failed_saves;
  const Replica* other = next_saver();
  if (other != nullptr && other->failed_saves == 0 && save_retries_++ < kSaveRetriesMax) {
    save_again();
  } else {
    save_retries_ = 0;
  }
}

void Coordinator::save_again() {
  saver_ = 0;
  saving_ = saved_;
  save_due_ = now_;
}

bool Coordinator::settle_last_save() {
  if (saver_ != 0) return false;
  if (!policy_.checkpoints || saved_ == step_) return true;
  if (saving_ != step_) save();
  return std::ranges::none_of(in_phase(Phase::member), [&](const Replica* member) {
    return member->save && member->save->idle <= save_allowance();
  });
}

}  // namespace monarch::quorum
