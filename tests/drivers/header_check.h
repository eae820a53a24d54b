#pragma once

// What test_driver_headers.py asserts of each declaration in driver.h.

#include <string_view>
#include <type_traits>

#include "monarch/device/driver.h"
#include "vendor.h"

using namespace monarch::device;

/// Whether a value of our type can stand for one of the real type.
template <class Ours, class Real>
constexpr bool stands_for() {
  using Target = std::remove_cv_t<std::remove_pointer_t<Real>>;
  if constexpr (std::is_same_v<Ours, void*>) {
    return sizeof(Real) == sizeof(Ours) &&
           (std::is_same_v<Real, CUDA_OR_HIP(CUdeviceptr, hipDeviceptr_t)> ||
            (std::is_pointer_v<Real> && (std::is_void_v<Target> || std::is_class_v<Target>)));
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Real>) {
    return stands_for<std::remove_cv_t<std::remove_pointer_t<Ours>>, Target>();
  } else if constexpr (std::is_class_v<Ours> && std::is_class_v<Real>) {
    // Without floats or padding, the size decides how a struct is passed.
    return sizeof(Ours) == sizeof(Real) && alignof(Ours) == alignof(Real) &&
           std::has_unique_object_representations_v<Ours> &&
           std::has_unique_object_representations_v<Real>;
  } else if constexpr (std::is_enum_v<Real>) {
    return std::is_integral_v<Ours> && sizeof(Ours) == sizeof(Real);
  } else {
    return std::is_same_v<Ours, Real>;
  }
}

template <class Ours, class Real>
constexpr bool kMatches = false;

template <class Result, class... Parameters, class RealResult, class... RealParameters>
  requires(sizeof...(Parameters) == sizeof...(RealParameters))
constexpr bool kMatches<Function<Result(Parameters...)>, RealResult(RealParameters...)> =
    stands_for<Result, RealResult>() && (stands_for<Parameters, RealParameters>() && ...);

#define SPELLING(name) #name

// A name that is a macro stands for a later version of the function.
#define CHECK_FUNCTION(member, symbol)                                    \
  static_assert(std::string_view(#symbol) == SPELLING(symbol) &&          \
                    kMatches<decltype(Driver::member), decltype(symbol)>, \
                "wrong: " #member)

#define CHECK_STRUCT(ours, real) static_assert(stands_for<ours, real>(), "wrong: " #ours)

#define CHECK_CONSTANT(ours, real) static_assert(ours == real, "wrong: " #ours)

struct EmptyDriver {
  Vendor vendor;
  monarch::io::Library library;
};

#define CHECK_FUNCTION_COUNT(count) \
  static_assert(sizeof(Driver) == sizeof(EmptyDriver) + count * sizeof(Symbol), "wrong: Driver")
