#pragma once

#include "monarch/tensor/instruction.h"

namespace monarch::tensor {

/// A recording is a run of instructions, turned into a function that can be replayed. Its ids count
/// from 0, in the order of `inputs` first.
struct Recording {
  /// `arguments` become the first inputs, and any other tensor that it did not make follows.
  /// What is not among `results` is freed after its last use.
  static Recording of(std::span<const Word> recorded, const std::vector<Id>& arguments,
                      const std::vector<Id>& results);

  /// Compares the two, apart from where they were issued and what their arguments were.
  bool does_the_same_as(const Recording& other) const;

  Words words;
  std::size_t length = 0;  // in instructions
  std::size_t argument_count = 0;
  std::vector<Id> inputs;     // as they were recorded
  std::vector<bool> written;  // for each of them, also through a view
  std::vector<Id> results;    // in its own ids
  std::vector<Id> made;       // as they were recorded
};

}  // namespace monarch::tensor
