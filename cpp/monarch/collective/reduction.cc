#include "monarch/collective/reduction.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

#include "monarch/base/error.h"

// Plain loops, which the compiler vectorises once for each instruction set.
namespace monarch::collective {
namespace {

using std::bit_cast;
using std::uint16_t;
using std::uint32_t;

// Each type says how its elements are stored, and how they are combined.
template <class T>
struct Plain {
  using Stored = T;
  using Wide = T;
  [[gnu::always_inline]] static T widen(T value) { return value; }
  [[gnu::always_inline]] static T narrow(T value) { return value; }
};

// As a mask and not as a branch, which would keep the loop from being vectorised.
[[gnu::always_inline]] inline uint32_t choose(bool first, uint32_t one, uint32_t other) {
  const uint32_t mask = 0U - static_cast<uint32_t>(first);
  return (one & mask) | (other & ~mask);
}

struct Bfloat16 {
  using Stored = uint16_t;
  using Wide = float;
  [[gnu::always_inline]] static float widen(uint16_t value) {
    return bit_cast<float>(uint32_t{value} << 16U);
  }
  [[gnu::always_inline]] static uint16_t narrow(float value) {
    const auto bits = bit_cast<uint32_t>(value);
    const uint32_t to_even = (bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
    return choose((bits & 0x7FFFFFFFU) > 0x7F800000U, 0x7FC0U, to_even);
  }
};

// A subnormal half is a multiple of 2^-24, which is the last place of a float from 0.5 to 1. So
// adding 0.5 converts and rounds it, even where subnormal floats are flushed to zero.
struct Float16 {
  using Stored = uint16_t;
  using Wide = float;
  static constexpr uint32_t kRebias = (127U - 15U) << 23U;
  static constexpr uint32_t kOneHalf = 126U << 23U;

  [[gnu::always_inline]] static float widen(uint16_t value) {
    const uint32_t size = value & 0x7FFFU;
    const uint32_t normal = (size << 13U) + choose(size >= 0x7C00U, 2 * kRebias, kRebias);
    const auto small = bit_cast<uint32_t>(bit_cast<float>(kOneHalf + size) - 0.5F);
    return bit_cast<float>(choose(size < 0x400U, small, normal) | (value & 0x8000U) << 16U);
  }
  [[gnu::always_inline]] static uint16_t narrow(float value) {
    const auto bits = bit_cast<uint32_t>(value);
    const uint32_t size = bits & 0x7FFFFFFFU;
    const uint32_t to_even = (size - kRebias + 0xFFFU + ((size >> 13U) & 1U)) >> 13U;
    const uint32_t small = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5F) - kOneHalf;
    const uint32_t number = choose(size < kRebias + (1U << 23U), small, std::min(to_even, 0x7C00U));
    return choose(size > 0x7F800000U, 0x7E00U, number) | ((bits >> 16U) & 0x8000U);
  }
};

template <Reduction How, class T>
[[gnu::always_inline]] inline T combine(T one, T other) {
  // NOLINTBEGIN(misc-redundant-expression): only a NaN differs from itself
  if constexpr (How == Reduction::min) {
    return ((other < one) | (other != other)) ? other : one;
  } else if constexpr (How == Reduction::max) {
    return ((other > one) | (other != other)) ? other : one;
    // NOLINTEND(misc-redundant-expression)
  } else if constexpr (std::is_floating_point_v<T>) {
    return How == Reduction::sum ? one + other : one * other;
  } else {
    using Bits = std::conditional_t<sizeof(T) == 8, std::uint64_t, uint32_t>;
    const Bits left = static_cast<std::make_unsigned_t<T>>(one);
    const Bits right = static_cast<std::make_unsigned_t<T>>(other);
    if (How == Reduction::sum) return static_cast<T>(left + right);
    if (How == Reduction::product) return static_cast<T>(left * right);
    if (How == Reduction::bit_and) return static_cast<T>(left & right);
    return static_cast<T>(How == Reduction::bit_or ? left | right : left ^ right);
  }
}

// A tensor that was made from a buffer need not be aligned.
template <class T>
[[gnu::always_inline]] inline T load(const char* array, std::size_t index) {
  T value;
  std::memcpy(&value, array + index * sizeof value, sizeof value);
  return value;
}

template <class Type, Reduction How, bool First>
[[gnu::always_inline]] inline void fold(typename Type::Wide* __restrict totals,
                                        const char* __restrict source, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    const auto value = Type::widen(load<typename Type::Stored>(source, i));
    totals[i] = First ? value : combine<How>(totals[i], value);
  }
}

template <class Type>
[[gnu::always_inline]] inline void store(const typename Type::Wide* __restrict totals,
                                         char* __restrict target, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    const auto value = Type::narrow(totals[i]);
    std::memcpy(target + i * sizeof value, &value, sizeof value);
  }
}

template <class Type, Reduction How>
[[gnu::always_inline]] inline void run(const Reducer::KernelArguments& arguments) {
  using Wide = typename Type::Wide;
  constexpr std::size_t kStoredBytes = sizeof(typename Type::Stored);
  constexpr bool kWidens = sizeof(Wide) != kStoredBytes;
  alignas(64) std::array<Wide, 2048 / sizeof(Wide)>
      block;  // NOLINT(*-member-init): `fold` fills it
  Wide* totals = block.data();
  const std::size_t elements = arguments.bytes / kStoredBytes;
  for (std::size_t at = 0; at < elements; at += block.size()) {
    const std::size_t count = std::min(block.size(), elements - at);
    for (const Reducer::Source& source : arguments.sources) {
      const bool first = &source == arguments.sources.data();
      if (kWidens && source.partial) {
        const char* data = source.data + at * sizeof(Wide);
        if (first) {
          fold<Plain<Wide>, How, true>(totals, data, count);
        } else {
          fold<Plain<Wide>, How, false>(totals, data, count);
        }
      } else {
        const char* data = source.data + at * kStoredBytes;
        if (first) {
          fold<Type, How, true>(totals, data, count);
        } else {
          fold<Type, How, false>(totals, data, count);
        }
      }
    }
    if (How == Reduction::sum && !arguments.partial &&
        (arguments.divisor != 1 || arguments.factor != 1)) {
      const auto factor = static_cast<Wide>(arguments.factor);
      const auto divisor = static_cast<std::common_type_t<Wide, int>>(arguments.divisor);
      for (std::size_t i = 0; i < count; ++i)
        totals[i] = static_cast<Wide>(totals[i] * factor / divisor);
    }
    if (kWidens && arguments.partial) {
      store<Plain<Wide>>(totals, arguments.target + at * sizeof(Wide), count);
    } else {
      store<Type>(totals, arguments.target + at * kStoredBytes, count);
    }
  }
}

template <class Type, Reduction How>
struct Kernels {
  static void baseline(const Reducer::KernelArguments& arguments) { run<Type, How>(arguments); }
#ifdef __x86_64__
  [[gnu::target("avx2")]] static void avx2(const Reducer::KernelArguments& arguments) {
    run<Type, How>(arguments);
  }
  [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl")]] static void avx512(
      const Reducer::KernelArguments& arguments) {
    run<Type, How>(arguments);
  }
#endif

  static Reducer::Kernel of([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
    // Wider vectors gain nothing on the rarer reductions, which wait for memory.
    if constexpr (How == Reduction::sum) {
      if (isa == Isa::avx512) return avx512;
    }
    if (isa != Isa::baseline) return avx2;
#endif
    return baseline;
  }
};

template <class Type>
Reducer::Kernel kernel_for(Reduction how, Isa isa) {
  using enum Reduction;
  if (how == sum || how == average) return Kernels<Type, sum>::of(isa);
  if (how == product) return Kernels<Type, product>::of(isa);
  if (how == min) return Kernels<Type, min>::of(isa);
  if (how == max) return Kernels<Type, max>::of(isa);
  if constexpr (std::is_integral_v<typename Type::Wide>) {
    using Bytes = Plain<std::uint8_t>;
    if (how == bit_and) return Kernels<Bytes, bit_and>::of(isa);
    return how == bit_or ? Kernels<Bytes, bit_or>::of(isa) : Kernels<Bytes, bit_xor>::of(isa);
  }
  return nullptr;
}

Reducer::Kernel kernel_for(std::string_view type, Reduction how, Isa isa) {
  if (type.starts_with("complex") && (how == Reduction::sum || how == Reduction::average)) {
    type = type == "complex32" ? "float16" : (type == "complex64" ? "float32" : "float64");
  } else if (type == "bool" && how != Reduction::average) {
    type = "uint8";
    if (how == Reduction::sum) how = Reduction::bit_or;
  }
  if (type == "float32") return kernel_for<Plain<float>>(how, isa);
  if (type == "bfloat16") return kernel_for<Bfloat16>(how, isa);
  if (type == "float16") return kernel_for<Float16>(how, isa);
  if (type == "float64") return kernel_for<Plain<double>>(how, isa);
  if (type == "int64") return kernel_for<Plain<std::int64_t>>(how, isa);
  if (type == "int32") return kernel_for<Plain<std::int32_t>>(how, isa);
  if (type == "int16") return kernel_for<Plain<std::int16_t>>(how, isa);
  if (type == "int8") return kernel_for<Plain<std::int8_t>>(how, isa);
  if (type == "uint8") return kernel_for<Plain<std::uint8_t>>(how, isa);
  return nullptr;
}

}  // namespace

DataType::DataType(std::string_view type_name, std::uint32_t element_bytes) : bytes(element_bytes) {
  type_name.copy(spelling.data(), spelling.size());
}

std::string_view DataType::name() const {
  return {spelling.data(), strnlen(spelling.data(), spelling.size())};
}

std::string_view name_of(Reduction reduction) {
  constexpr std::array kNames{"sum", "avg", "product", "min", "max", "band", "bor", "bxor"};
  return kNames[static_cast<std::size_t>(reduction) % kNames.size()];
}

Isa best_isa() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return Isa::avx512;
  }
  if (__builtin_cpu_supports("avx2")) return Isa::avx2;
#endif
  return Isa::baseline;
}

Reducer::Reducer(const DataType& type, Reduction reduction, double factor, int ranks, Isa isa)
    : kernel_(kernel_for(type.name(), reduction, isa)),
      factor_(factor),
      divisor_(reduction == Reduction::average ? ranks : 1) {
  const std::string_view name = type.name();
  const bool is_float = name.find("float") != std::string_view::npos || name.starts_with("complex");
  if (kernel_ == nullptr || (factor != 1 && !is_float)) {
    throw Error(Code::invalid_argument, "there is no ", factor != 1 ? "scaled " : "",
                name_of(reduction), " of ", name, " tensors");
  }
  if (name.ends_with("float16") || name == "complex32") widening_ = 2;
}

}  // namespace monarch::collective
