#pragma once

// Declares `vtext` and its argument types. They are fmt's, except with CCL_NO_LOG, which promises
// a build that needs no fmt.

#include <string>

#if !defined(CCL_NO_LOG)

#include <iterator>

// From fmt 11 on, core.h includes the large format.h, which nvcc cannot always compile.
#if __has_include(<fmt/base.h>)
#include <fmt/base.h>
#else
// fmt 9 turns constexpr off under nvcc, yet needs it in C++20. The macro is fmt's own: core.h
// defines it in any case.
#if defined(__NVCC__) && !defined(FMT_USE_CONSTEXPR)
#define FMT_USE_CONSTEXPR 1
#endif
#include <fmt/core.h>
#endif

namespace ccl::inline v1::detail {

/// A format string that is checked against `Args` at compile time.
template <class... Args>
using Format = fmt::format_string<const Args&...>;
using FormatView = fmt::string_view;
using FormatArgs = fmt::format_args;
using fmt::make_format_args;

FormatView view_of(const auto& format) {
#if FMT_VERSION >= 110000
  return format.get();
#else
  return format;
#endif
}

[[gnu::noinline]] inline std::string vtext(FormatView format, FormatArgs args) {
#if FMT_VERSION >= 110000
  std::string out;
  fmt::vformat_to(std::back_inserter(out), format, args);
  return out;
#else
  // Not vformat_to, whose name clang 18 and later mangle otherwise than the GCC that built fmt.
  return fmt::vformat(format, args);
#endif
}

}  // namespace ccl::inline v1::detail

#else

#include <array>
#include <concepts>
#include <cstdio>
#include <span>
#include <string_view>

namespace ccl::inline v1::detail {

/// An argument, with the printf conversion that prints it by default.
struct FormatArg {
  FormatArg(std::string_view value) : string{value} {}
  FormatArg(const char& value) : string{&value, 1} {}
  FormatArg(std::floating_point auto value) : real{value}, conversion{'g'} {}
  template <std::integral Integer>
  FormatArg(Integer value)
      : integer{static_cast<long long>(value)},
        conversion{std::signed_integral<Integer> ? 'd' : 'u'} {}

  std::string_view string;
  long long integer = 0;
  double real = 0;
  char conversion = 's';
};

using FormatView = std::string_view;
template <class...>
using Format = FormatView;
using FormatArgs = std::span<const FormatArg>;

inline FormatView view_of(FormatView format) { return format; }

auto make_format_args(const auto&... args) {
  return std::array<FormatArg, sizeof...(args)>{FormatArg(args)...};
}

/// Hands each field to printf. A test holds the library's format strings to what the two share.
[[gnu::noinline]] inline std::string vtext(FormatView format, FormatArgs args) {
  std::string out;
  for (const FormatArg& arg : args) {
    const std::size_t open = format.find('{');
    const std::size_t close = format.find('}', open);
    out += format.substr(0, open);
    std::string spec{format.substr(open, close - open)};
    format.remove_prefix(close + 1);
    if (arg.conversion == 's') {
      out += arg.string;
      continue;
    }
    spec.replace(0, 2, "%");
    if (spec.back() < 'a') spec += arg.conversion;
    std::array<char, 64> digits{};
    (void)(arg.conversion == 'g'
               ? std::snprintf(digits.data(), digits.size(), spec.c_str(), arg.real)
               : std::snprintf(digits.data(), digits.size(),
                               spec.insert(spec.size() - 1, "ll").c_str(), arg.integer));
    out += digits.data();
  }
  return out += format;
}

}  // namespace ccl::inline v1::detail

#endif
