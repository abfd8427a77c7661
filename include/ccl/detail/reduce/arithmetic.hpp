#pragma once

#include "../util/element.hpp"

// Arithmetic that gives the same bits on host and device: integers wrap, and a product is never
// fused with a sum.
namespace ccl::inline v1::detail {

/// An unsigned type that is not promoted to `int`, whose overflow is undefined.
template <class T>
using Wrapping = std::conditional_t<sizeof(T) <= 4, std::uint32_t, std::uint64_t>;

template <class T>
CCL_HOST_DEVICE T add(T a, T b) {
  if constexpr (BooleanElement<T>) {
    return a || b;
  } else if constexpr (IntegerElement<T>) {
    return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
  } else if constexpr (ComplexElement<T>) {
    return {a.re + b.re, a.im + b.im};
  } else {
    return a + b;
  }
}

/// Hides where a value came from. GCC's vectoriser fuses a complex product even when told not to.
template <class T>
CCL_HOST_DEVICE T opaque(T value) {
#if !defined(__CUDA_ARCH__)
  asm("" : "+m"(value));
#endif
  return value;
}

template <class T>
CCL_HOST_DEVICE T multiply(T a, T b) {
  if constexpr (BooleanElement<T>) {
    return a && b;
  } else if constexpr (IntegerElement<T>) {
    return static_cast<T>(static_cast<Wrapping<T>>(a) * static_cast<Wrapping<T>>(b));
  } else if constexpr (ComplexElement<T>) {
    return {opaque(multiply(a.re, b.re)) - opaque(multiply(a.im, b.im)),
            multiply(a.re, b.im) + multiply(a.im, b.re)};
#if defined(__CUDA_ARCH__)
  } else if constexpr (std::same_as<T, float>) {
    return __fmul_rn(a, b);
  } else if constexpr (std::same_as<T, double>) {
    return __dmul_rn(a, b);
#endif
  } else {
    return a * b;
  }
}

/// Works on the bits, so it holds under -ffast-math.
template <class T>
CCL_HOST_DEVICE bool is_nan(T value) {
  if constexpr (std::same_as<T, float>) {
    return (same_bits<std::uint32_t>(value) & 0x7fffffffU) > 0x7f800000U;
  } else if constexpr (std::same_as<T, double>) {
    return (same_bits<std::uint64_t>(value) & 0x7fffffffffffffffU) > 0x7ff0000000000000U;
  } else {
    return false;
  }
}

template <class Stored>
CCL_HOST_DEVICE typename Element<Stored>::Wide widen(Stored value) {
  return static_cast<typename Element<Stored>::Wide>(value);
}

/// Rounds an accumulator to the element type. Every NaN becomes the one that a GPU makes.
template <class Stored>
CCL_HOST_DEVICE Stored narrow(typename Element<Stored>::Wide value) {
  if constexpr (std::floating_point<Stored>) {
    using Bits = UnsignedOfSize<sizeof(Stored)>;
    return same_bits<Stored>(is_nan(value) ? ~Bits{0} >> 1 : same_bits<Bits>(value));
  } else if constexpr (ComplexElement<Stored>) {
    using Real = typename Stored::value_type;
    return {narrow<Real>(value.re), narrow<Real>(value.im)};
  } else {
    return static_cast<Stored>(value);
  }
}

}  // namespace ccl::inline v1::detail
