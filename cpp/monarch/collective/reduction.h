#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace monarch::collective {

/// A data type is a type of element, by torch's name for it. Any can be moved; those with numbers
/// can be reduced.
struct DataType {
  DataType() = default;
  DataType(std::string_view type_name, std::uint32_t element_bytes);

  std::string_view name() const;
  bool operator==(const DataType&) const = default;

  std::array<char, 20> spelling{};
  std::uint32_t bytes = 1;
};

/// A reduction says how elements are combined.
enum class Reduction : std::uint8_t { sum, average, product, min, max, bit_and, bit_or, bit_xor };
std::string_view name_of(Reduction reduction);

/// These are instruction sets, each of which includes those before it.
enum class Isa : std::uint8_t { baseline, avx2, avx512 };
Isa best_isa();

/// A reducer combines arrays element by element, in the order given. Halves are combined as fp32,
/// and rounded once at the end. Integers wrap, and a NaN wins every comparison.
class Reducer {
 public:
  /// A *partial* result keeps the width in which elements are combined.
  struct Source {
    const char* data;
    bool partial = false;
  };

  /// A final sum is multiplied by `factor`, and an average divided by `ranks`. Throws `Error` if
  /// the type has no such reduction.
  Reducer(const DataType& type, Reduction reduction, double factor, int ranks,
          Isa isa = best_isa());

  /// How many times as large as its sources a partial result is.
  std::size_t widening() const { return widening_; }
  /// `bytes` is the size of a source that is not partial. `target` may be one of the sources.
  void reduce(std::span<const Source> sources, std::size_t bytes, char* target,
              bool partial) const {
    kernel_({sources, bytes, target, partial, factor_, divisor_});
  }

  struct KernelArguments {
    std::span<const Source> sources;
    std::size_t bytes;
    char* target;
    bool partial;
    double factor;
    int divisor;
  };
  using Kernel = void (*)(const KernelArguments&);

 private:
  Kernel kernel_ = nullptr;
  std::size_t widening_ = 1;
  double factor_;
  int divisor_;
};

}  // namespace monarch::collective
