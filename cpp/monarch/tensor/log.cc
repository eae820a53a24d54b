#include "monarch/tensor/log.h"

#include <utility>

namespace monarch::tensor {

const char* Storage::objection(bool writes) const {
  if (!dropped_at.empty()) return "DROPPED";
  if (writes && (borrowers != 0 || read_only)) return "MUTATING_BORROW";
  return lent_mutably ? "BORROWED" : nullptr;
}

void Log::append(const Instruction& instruction) {
  write_frees();
  instruction.append_to(words_);
  if (recording_) instruction.append_to(*recording_);
  ++length_;
  note_work();
}

void Log::free(Id id) {
  if (state_ == State::closed) return;
  frees_.push_back(2 * id);
  note_work();
}

void Log::write_frees() {
  if (frees_.empty()) return;
  Instruction{.form = kFree, .inputs = frees_}.append_to(words_);
  frees_.clear();
}

void Log::note_work() {
  if (state_ != State::empty) return;
  state_ = State::filled;
  state_.notify_all();
}

Words Log::take() {
  write_frees();
  length_ = 0;
  if (state_ == State::filled) state_ = State::empty;
  return std::exchange(words_, {});
}

std::size_t Log::mark() {
  write_frees();
  return words_.size();
}

void Log::discard_from(std::size_t mark) {
  for (auto rest = std::span<const Word>(words_).subspan(mark); !rest.empty();) {
    Word& form = words_[words_.size() - rest.size()];
    if (Instruction::take(rest).form != kFree) form = kDiscarded;
  }
}

Words Log::end_recording() { return std::exchange(recording_, {}).value_or(Words()); }

bool Log::await_work() const {
  state_.wait(State::empty);
  return state_ != State::closed;
}

void Log::close() {
  state_ = State::closed;
  state_.notify_all();
}

Handle::Handle(std::shared_ptr<Log> log, Word mesh, std::shared_ptr<Storage> storage)
    : log(std::move(log)),
      id(this->log->next_id()),
      mesh(mesh),
      storage(storage ? std::move(storage) : std::make_shared<Storage>()) {
  this->storage->views.insert(id);
}

Handle::~Handle() {
  if (storage && storage->views.erase(id) != 0) log->free(id);
}

void Handle::drop(std::string where) const {
  if (storage->dropped_at.empty()) storage->dropped_at = std::move(where);
  for (const Id view : std::exchange(storage->views, {})) log->free(view);
}

}  // namespace monarch::tensor
