#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "monarch/base/error.h"

// An instruction is what a controller tells the workers of distributed tensors to do. Every worker
// gets every instruction, and each says which tensors it reads, writes and makes. So a worker can
// follow what depends on its own failure, also through work that is not its own.
namespace monarch::tensor {

using Word = std::int64_t;
using Words = std::vector<Word>;
/// An id names one tensor on each proc of a mesh. It is never used again for another.
using Id = Word;

/// Forms from 0 are operators that were defined earlier.
inline constexpr Word kTask = -1;       // the next of the tasks that come with the instructions
inline constexpr Word kFree = -2;       // its inputs
inline constexpr Word kReplay = -3;     // the recording that its one immediate names
inline constexpr Word kDiscarded = -4;  // its outputs exist only as faults

/// This is a view of one instruction in a run of words.
struct Instruction {
  static constexpr std::size_t kHeadWords = 6;
  static constexpr Word kFresh = -1;

  Word form = 0;
  Word mesh = 0;
  Word site = 0;                  // where in the controller it was issued
  std::span<const Word> inputs;   // twice the id, and one more if it is written
  std::span<const Word> outputs;  // pairs: an id, and the input that it is a view of or `kFresh`
  std::span<const Word> immediates;

  Id input(std::size_t i) const { return inputs[i] / 2; }
  bool writes(std::size_t i) const { return inputs[i] % 2 != 0; }
  std::size_t output_count() const { return outputs.size() / 2; }
  Id output(std::size_t i) const { return outputs[2 * i]; }
  Word base(std::size_t i) const { return outputs[(2 * i) + 1]; }

  void append_to(Words& words) const {
    words.insert(words.end(), {form, mesh, site, std::ssize(inputs), std::ssize(outputs),
                               std::ssize(immediates)});
    for (const auto part : {inputs, outputs, immediates}) {
      words.insert(words.end(), part.begin(), part.end());
    }
  }

  /// Removes the first from `rest`. Throws `Error` if it is malformed.
  static Instruction take(std::span<const Word>& rest) {
    const auto cut = [&](Word count) {
      if (count < 0 || count > std::ssize(rest)) throw Error(Code::protocol, "a torn instruction");
      const auto part = rest.first(count);
      rest = rest.subspan(count);
      return part;
    };
    const auto head = cut(kHeadWords);
    return {head[0], head[1], head[2], cut(head[3]), cut(head[4]), cut(head[5])};
  }
};

}  // namespace monarch::tensor
