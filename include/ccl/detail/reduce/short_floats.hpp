#pragma once

#include <cstring>

#include "mean.hpp"

// Converts whole vectors of short floats, most by the processor's instructions for float16, and
// gives the bits that float16.hpp and float8.hpp give. Assembly spares every user's file the
// intrinsics' headers, which are slow to compile.
namespace ccl::inline v1::detail {

/// Each of the `Halves` below converts one register of `Words` between float16 and float. It rounds
/// to nearest even, and keeps the leading bits of a NaN. This one stands for a processor that
/// cannot.
struct NoHalves;

#if defined(__x86_64__)
struct Avx2Halves {
  using Words [[gnu::vector_size(32)]] = std::uint16_t;
  using SignedWords [[gnu::vector_size(32)]] = std::int16_t;
  using Pairs [[gnu::vector_size(32)]] = std::uint32_t;
  using Floats [[gnu::vector_size(32)]] = float;

  [[gnu::target("avx2")]] static void widen(const void* from, Floats& low, Floats& high) {
    const auto* const halves = static_cast<const std::byte(*)[sizeof(Words) / 2]>(from);
    asm("vcvtph2ps %2, %0; vcvtph2ps %3, %1"
        : "=x"(low), "=x"(high)
        : "m"(halves[0]), "m"(halves[1]));
  }

  [[gnu::target("avx2")]] static void narrow(const Floats& low, const Floats& high, Words& to) {
    [[maybe_unused]] Words upper;
    asm("vcvtps2ph $0, %3, %x1; vcvtps2ph $0, %2, %x0; vinsertf128 $1, %x1, %0, %0"
        : "=x"(to), "=&x"(upper)
        : "x"(low), "x"(high));
  }
};

struct Avx512Halves {
  using Words [[gnu::vector_size(64)]] = std::uint16_t;
  using SignedWords [[gnu::vector_size(64)]] = std::int16_t;
  using Pairs [[gnu::vector_size(64)]] = std::uint32_t;
  using Floats [[gnu::vector_size(64)]] = float;

  [[gnu::target("avx512bw")]] static void widen(const void* from, Floats& low, Floats& high) {
    const auto* const halves = static_cast<const std::byte(*)[sizeof(Words) / 2]>(from);
    asm("vcvtph2ps %2, %0; vcvtph2ps %3, %1"
        : "=x"(low), "=x"(high)
        : "m"(halves[0]), "m"(halves[1]));
  }

  [[gnu::target("avx512bw")]] static void narrow(const Floats& low, const Floats& high, Words& to) {
    [[maybe_unused]] Words upper;
    asm("vcvtps2ph $0, %3, %t1; vcvtps2ph $0, %2, %t0; vinsertf64x4 $1, %t1, %0, %0"
        : "=x"(to), "=&x"(upper)
        : "x"(low), "x"(high));
  }
};
#endif

#if defined(__aarch64__)
struct NeonHalves {
  using Words [[gnu::vector_size(16)]] = std::uint16_t;
  using SignedWords [[gnu::vector_size(16)]] = std::int16_t;
  using Pairs [[gnu::vector_size(16)]] = std::uint32_t;
  using Floats [[gnu::vector_size(16)]] = float;

  static void widen(const void* from, Floats& low, Floats& high) {
    Words halves;
    std::memcpy(&halves, from, sizeof halves);
    asm("fcvtl %0.4s, %2.4h\n\tfcvtl2 %1.4s, %2.8h" : "=&w"(low), "=w"(high) : "w"(halves));
  }

  static void narrow(const Floats& low, const Floats& high, Words& to) {
    asm("fcvtn %0.4h, %1.4s\n\tfcvtn2 %0.8h, %2.4s" : "=&w"(to) : "w"(low), "w"(high));
  }
};

using BaselineHalves = NeonHalves;
#else
using BaselineHalves = NoHalves;
#endif

/// Converts one register of float16 or float8. A float8 goes through a float16, whose upper bits it
/// is: E5M2 as it stands, and E4M3 at 1/256 of its value. The floats of a float8 register hold its
/// even elements and then its odd ones, which saves shuffles both ways.
///
/// Vectors are passed by reference, since the way to pass them by value depends on the target.
template <class T, class Halves>
class ShortFloatVector {
  using Words = typename Halves::Words;
  using SignedWords = typename Halves::SignedWords;
  using Floats = typename Halves::Floats;

  static constexpr bool is_e4m3 = std::same_as<T, float8_e4m3>;

 public:
  static constexpr std::size_t lanes = sizeof(Words) / sizeof(T);
  /// `widen` gives the values divided by this, and `narrow` takes them so.
  static constexpr float scale = is_e4m3 ? 256 : 1;

  [[gnu::always_inline]] static void widen(const std::byte* from, float* to) {
    if constexpr (sizeof(T) == 1) {
      Words words;
      std::memcpy(&words, from, sizeof words);
      widen_upper_bytes(words << 8, to);
      widen_upper_bytes(words, to + lanes / 2);
    } else {
      widen_halves(from, to);
    }
  }

  /// Each value must have been through `prepare`.
  [[gnu::always_inline]] static void narrow(const float* from, std::byte* to) {
    Words words;
    narrow_to_halves(from, words);
    if constexpr (sizeof(T) == 1) {
      Words odd;
      narrow_to_halves(from + lanes / 2, odd);
      round_to_upper_bytes(words);
      round_to_upper_bytes(odd);
      words = words >> 8 | (odd & 0xff00);
    }
    std::memcpy(to, &words, sizeof words);
  }

  /// For a float8, this rounds to odd, at a precision that float16 holds down to half of the
  /// smallest float8. The rounding to float8 then gives what it would give for `value` itself.
  [[gnu::always_inline]] static float prepare(float value) {
    if constexpr (sizeof(T) == 2) return detail::narrow<float>(value);
    constexpr std::uint32_t dropped = 0x1ffff;
    const auto bits = same_bits<std::uint32_t>(value);
    return same_bits<float>((bits | ((bits & dropped) + dropped)) & ~dropped);
  }

 private:
  [[gnu::always_inline]] static void widen_halves(const void* halves, float* to) {
    Floats low;
    Floats high;
    Halves::widen(halves, low, high);
    std::memcpy(to, &low, sizeof low);
    std::memcpy(to + sizeof low / sizeof *to, &high, sizeof high);
  }

  [[gnu::always_inline]] static void narrow_to_halves(const float* from, Words& halves) {
    Floats low;
    Floats high;
    std::memcpy(&low, from, sizeof low);
    std::memcpy(&high, from + sizeof low / sizeof *from, sizeof high);
    Halves::narrow(low, high, halves);
  }

  [[gnu::always_inline]] static void widen_upper_bytes(const Words& words, float* to) {
    Words halves = words & 0xff00;
    if constexpr (is_e4m3) {
      halves = Words(SignedWords(words) >> 1) & 0xbf80;
      // Only the NaN carries into the exponent's top bit.
      halves |= (halves + 0x80) & 0x4000;
    }
    widen_halves(&halves, to);
  }

  [[gnu::always_inline]] static void round_to_upper_bytes(Words& halves) {
    const auto magnitude = SignedWords(halves & 0x7fff);
    // nvcc crashes on a vector that is a constant expression.
    const SignedWords largest = (magnitude & 0) + (is_e4m3 ? 0x7e00 / 2 : 0x7b00);
    const Words size = Words(magnitude < largest ? magnitude : largest) << (is_e4m3 ? 1 : 0);
    const Words rounded = (size + 0x7f + (size >> 8 & 1)) | (halves & 0x8000);
    const auto is_nan = Words(magnitude > 0x7c00);
    halves = (rounded & ~is_nan) | is_nan >> 1;
  }
};

/// A bfloat16 is the upper half of a float, so with the even elements first it needs no shuffle.
template <class Halves>
class ShortFloatVector<bfloat16, Halves> {
  static constexpr std::size_t pairs = sizeof(typename Halves::Words) / sizeof(float);
  static constexpr std::uint32_t upper = 0xffff0000;

 public:
  static constexpr std::size_t lanes = 2 * pairs;
  static constexpr float scale = 1;

  [[gnu::always_inline]] static void widen(const std::byte* from, float* to) {
    typename Halves::Pairs both;
    std::memcpy(&both, from, sizeof both);
    const auto even = both << 16;
    const auto odd = both & upper;
    std::memcpy(to, &even, sizeof even);
    std::memcpy(to + pairs, &odd, sizeof odd);
  }

  [[gnu::always_inline]] static void narrow(const float* from, std::byte* to) {
    typename Halves::Pairs even;
    typename Halves::Pairs odd;
    std::memcpy(&even, from, sizeof even);
    std::memcpy(&odd, from + pairs, sizeof odd);
    const auto both = even >> 16 | (odd & upper);
    std::memcpy(to, &both, sizeof both);
  }

  /// Rounds the upper half to nearest even.
  [[gnu::always_inline]] static float prepare(float value) {
    const auto bits = same_bits<std::uint32_t>(value);
    return same_bits<float>(is_nan(value) ? 0x7fff0000 : bits + 0x7fff + (bits >> 16 & 1));
  }
};

/// Each returns a reduction on floats that has the same accumulator. A mean gives the plain sum.
template <class T, OpCode Code>
PlainReduction<float, Code> on_floats(const PlainReduction<T, Code>& /*reduction*/) {
  return {};
}
template <class T>
WeightedSumReduction<float> on_floats(const WeightedSumReduction<T>& /*reduction*/) {
  return {};
}

/// Whether scaling all operands by a power of two scales the result by just that, for any float8.
template <class Reduction>
inline constexpr bool commutes_with_scaling = is_instance<Reduction, FloatMeanReduction>;
template <class T, OpCode Code>
inline constexpr bool commutes_with_scaling<PlainReduction<T, Code>> = Code != OpCode::prod;

/// Whether the vector loop converts the elements with `Halves`. A mean of bfloat16 may overflow a
/// float, and is left to the loop that checks for that.
template <class Reduction, class Halves, class T = typename Reduction::Value>
concept ConvertsVectors = !std::same_as<Halves, NoHalves> && !is_functor_reduction<Reduction> &&
                          RealElement<T> && sizeof(T) <= 2 && !is_wide_mean_reduction<Reduction>;

}  // namespace ccl::inline v1::detail
