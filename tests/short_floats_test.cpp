#include <algorithm>
#include <bit>
#include <ccl/detail/util/element.hpp>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "support/catch.hpp"

namespace {

template <class T>
using Limits = std::numeric_limits<T>;

/// A narrow float as its specification gives it. Codes below `finite_codes` ascend in value.
struct Format {
  int mantissa_bits;
  int bias;
  unsigned finite_codes;
  unsigned sign;
  bool has_infinity;
  bool saturates;

  [[nodiscard]] double value_of(unsigned code) const {
    const unsigned one = 1U << mantissa_bits;
    const int exponent = static_cast<int>(code >> mantissa_bits);
    const unsigned mantissa = code % one + (exponent == 0 ? 0 : one);
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  }
};

/// Every code widens rightly. Every value, every tie and the floats on both sides of each tie
/// narrow rightly, which settles a rounding that is monotonic.
template <class T>
void check_conversions(const Format& format) {
  using Bits = ccl::detail::UnsignedOfSize<sizeof(T)>;
  const auto decode = [](unsigned code) -> float {
    return std::bit_cast<T>(static_cast<Bits>(code));
  };
  const float infinity = Limits<float>::infinity();
  const unsigned overflow = format.finite_codes - (format.saturates ? 1 : 0);
  std::vector<unsigned> wrong;
  const auto expect_narrow = [&](float value, unsigned code) {
    code = std::min(code, overflow);
    const bool right = std::bit_cast<Bits>(T{value}) == code &&
                       std::bit_cast<Bits>(T{-value}) == (code | format.sign);
    if (!right) wrong.push_back(code);
  };
  const auto expect_wide = [&](unsigned code, float value) {
    const float negative = decode(code | format.sign);
    if (decode(code) != value || negative != -value || !std::signbit(negative)) {
      wrong.push_back(code);
    }
  };
  for (unsigned code = 0; code < format.finite_codes; ++code) {
    const auto value = static_cast<float>(format.value_of(code));
    const auto tie = static_cast<float>((format.value_of(code) + format.value_of(code + 1)) / 2);
    expect_wide(code, value);
    expect_narrow(value, code);
    expect_narrow(std::nextafter(tie, 0.0F), code);
    expect_narrow(tie, code + code % 2);
    expect_narrow(std::nextafter(tie, infinity), code + 1);
  }
  if (format.has_infinity) expect_wide(format.finite_codes, infinity);
  for (unsigned code = format.finite_codes + (format.has_infinity ? 1 : 0); code < format.sign;
       ++code) {
    if (!std::isnan(decode(code)) || !std::isnan(decode(code | format.sign))) wrong.push_back(code);
  }
  expect_narrow(Limits<float>::denorm_min(), 0);
  expect_narrow(Limits<float>::max(), overflow);
  expect_narrow(infinity, overflow);
  wrong.resize(std::min<std::size_t>(wrong.size(), 8));
  CAPTURE(wrong);
  CHECK(wrong.empty());
  for (const std::uint32_t nan : {0x7f800001U, 0x7fc00000U, 0xffffffffU}) {
    CHECK(std::bit_cast<Bits>(T{std::bit_cast<float>(nan)}) == format.sign - 1);
  }
}

}  // namespace

TEST_CASE("float16 converts as IEEE 754 says") {
  check_conversions<ccl::float16>({10, 15, 0x7c00, 0x8000, true, false});
}

TEST_CASE("bfloat16 rounds to nearest even") {
  check_conversions<ccl::bfloat16>({7, 127, 0x7f80, 0x8000, true, false});
}

TEST_CASE("the 8-bit floats round to nearest even and saturate") {
  check_conversions<ccl::float8_e4m3>({3, 7, 0x7f, 0x80, false, true});
  check_conversions<ccl::float8_e5m2>({2, 15, 0x7c, 0x80, true, true});
}
