#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "monarch/tensor/instruction.h"

namespace monarch::tensor {

/// A storage is what a tensor and its views have in common.
struct Storage {
  std::set<Id> views;          // that the workers hold
  std::string dropped_at;      // not empty once it has been dropped
  std::int32_t borrowers = 0;  // on other streams
  bool lent_mutably = false;
  bool read_only = false;   // it is itself borrowed
  bool is_watched = false;  // each use needs a closer look

  /// Why an operation may not use it, as the code that users see. Null if it may.
  const char* objection(bool writes) const;
};

/// A log holds the instructions of one stream that the controller has yet to send. It needs outside
/// locking.
class Log {
 public:
  Id next_id() { return ++last_id_; }
  void append(const Instruction& instruction);
  /// It takes effect behind all that has been appended.
  void free(Id id);

  /// In instructions. A replay counts as its recording's.
  std::size_t length() const { return length_; }
  void add_length(std::size_t more) { length_ += more; }
  Words take();

  /// A place that `discard_from` can go back to, until the next `take`.
  std::size_t mark();
  /// The instructions will do nothing, but for freeing.
  void discard_from(std::size_t mark);

  /// Until `end_recording`, instructions are also copied.
  void begin_recording() { recording_.emplace(); }
  Words end_recording();
  bool is_recording() const { return recording_.has_value(); }

  /// These two need no lock. It blocks until there is something to take, or gives false for
  /// `close`.
  bool await_work() const;
  void close();

 private:
  enum class State : std::uint8_t { empty, filled, closed };

  void write_frees();
  void note_work();

  Id last_id_ = 0;
  Words words_;
  Words frees_;
  std::size_t length_ = 0;
  std::optional<Words> recording_;
  std::atomic<State> state_ = State::empty;
};

/// A handle is the controller's reference to a tensor. The workers free the tensor when the handle
/// is destroyed.
class Handle {
 public:
  /// Without a `storage`, it has a new one.
  Handle(std::shared_ptr<Log> log, Word mesh, std::shared_ptr<Storage> storage);
  Handle(Handle&&) = default;
  ~Handle();

  /// Frees it and all its views now.
  void drop(std::string where) const;

  std::shared_ptr<Log> log;
  Id id;
  Word mesh;
  std::shared_ptr<Storage> storage;
};

}  // namespace monarch::tensor
