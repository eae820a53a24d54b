#pragma once

#include <memory>
#include <optional>
#include <unordered_map>

#include "monarch/tensor/instruction.h"

namespace monarch::tensor {

/// A tensor table holds one worker's tensors on one stream, and knows which of them depend on one
/// of its failures.
///
/// A fault belongs to a storage, so it reaches all views, and the first one stays. One thread.
template <class Value, class Fault>
class TensorTable {
 public:
  class Executor {
   public:
    struct Routine {
      std::span<const Word> words;
      std::span<const Id> results;
      std::unique_ptr<Executor> executor;
    };

    virtual ~Executor() = default;
    /// Gives a fault, or fills `outputs`, or on another mesh's instruction does neither. With a
    /// `cause`, inputs may be missing, and it should only do what other workers wait for.
    virtual std::optional<Fault> execute(const Instruction& instruction,
                                         std::span<const Value> inputs, const Fault* cause,
                                         std::vector<Value>& outputs) = 0;
    /// The inputs that the instruction which has just failed changed, beyond those that it names.
    virtual std::vector<std::size_t> take_spoiled() { return {}; }
    virtual Fault discarded(const Instruction& instruction) = 0;
    virtual Routine recording(Word id) = 0;
  };

  /// Throws `Error` for instructions that make no sense.
  void run(std::span<const Word> words, Executor& executor) {
    while (!words.empty()) {
      const Instruction next = Instruction::take(words);
      if (next.form == kFree) {
        for (std::size_t i = 0; i < next.inputs.size(); ++i) slots_.erase(next.input(i));
      } else if (next.form == kDiscarded) {
        make_outputs(next, executor.discarded(next));
      } else if (next.form == kReplay) {
        replay(next, executor);
      } else {
        execute(next, executor);
      }
    }
  }

  std::size_t size() const { return slots_.size(); }

 private:
  using Cell = std::shared_ptr<std::optional<Fault>>;
  struct Slot {
    Value value;
    Cell fault;
  };

  Slot& slot(Id id) {
    const auto found = slots_.find(id);
    if (found == slots_.end()) throw Error(Code::protocol, "an instruction for a freed tensor");
    return found->second;
  }

  void execute(const Instruction& next, Executor& executor) {
    std::optional<Fault> cause;
    for (std::size_t i = 0; i < next.inputs.size(); ++i) {
      const Slot& input = slot(next.input(i));
      inputs_.push_back(input.value);
      if (!cause) cause = *input.fault;
    }
    auto fault = executor.execute(next, inputs_, cause ? &*cause : nullptr, outputs_);
    inputs_.clear();
    if (cause) fault = std::move(cause);
    for (std::size_t i = 0; fault && i < next.inputs.size(); ++i) {
      if (auto& own = *slot(next.input(i)).fault; next.writes(i) && !own) own = fault;
    }
    for (const std::size_t i : fault ? executor.take_spoiled() : std::vector<std::size_t>()) {
      if (auto& own = *slot(next.input(i)).fault; !own) own = fault;
    }
    make_outputs(next, fault);
  }

  // A view that could not be made says nothing about its base.
  void make_outputs(const Instruction& next, const std::optional<Fault>& fault) {
    outputs_.resize(next.output_count());
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      const bool globals = !fault && next.base(i) != Instruction::kFresh;
      Cell cell = globals ? slot(next.input(next.base(i))).fault
                          : std::make_shared<std::optional<Fault>>(fault);
      slots_[next.output(i)] = {fault ? Value() : std::move(outputs_[i]), std::move(cell)};
    }
    outputs_.clear();
  }

  void replay(const Instruction& next, Executor& executor) {
    const auto routine = executor.recording(next.immediates.front());
    TensorTable inner;
    for (std::size_t i = 0; i < next.inputs.size(); ++i) {
      inner.slots_[static_cast<Id>(i)] = slot(next.input(i));
    }
    inner.run(routine.words, *routine.executor);
    for (std::size_t i = 0; i < next.output_count(); ++i) {
      slots_[next.output(i)] = inner.slot(routine.results[i]);
    }
  }

  std::unordered_map<Id, Slot> slots_;
  std::vector<Value> inputs_;
  std::vector<Value> outputs_;
};

}  // namespace monarch::tensor
