#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "../util/text.hpp"
#include "../util/words.hpp"

namespace ccl::inline v1::detail {

/// In lower case, with at least `digits` of them.
[[gnu::cold]] inline std::string hexadecimal(std::uint64_t number, std::size_t digits) {
  std::string out;
  for (; number != 0 || out.size() < digits; number /= 16) {
    out.insert(out.begin(), "0123456789abcdef"[number % 16]);
  }
  return out;
}

/// `domain:bus:device.function` as a number that sorts as the addresses do. Any letter case and
/// any number of leading zeros will do, since sysfs, CUDA and NVML differ in those.
[[gnu::cold]] inline std::optional<std::uint64_t> parse_bus_id(std::string_view words) {
  std::uint64_t number = 0;
  for (const char end : {':', ':', '.', '\0'}) {
    const std::size_t length = end == '\0' ? words.size() : words.find(end);
    const auto field = parse_digits(words.substr(0, length), 16);
    const bool is_domain = end == ':' && words.find(':', length + 1) != words.npos;
    if (length == words.npos || !field || *field > (is_domain ? 0xffffffff : 0xff)) return {};
    number = number << 8 | static_cast<std::uint64_t>(*field);
    words.remove_prefix(end == '\0' ? length : length + 1);
  }
  return number;
}

/// As sysfs spells it. Words that are no bus ID stay as they are.
[[gnu::cold]] inline std::string canonical_bus_id(std::string_view words) {
  const std::optional<std::uint64_t> number = parse_bus_id(words);
  if (!number) return std::string{words};
  return text("{}:{}:{}.{}", hexadecimal(*number >> 24, 4), hexadecimal(*number >> 16 & 0xff, 2),
              hexadecimal(*number >> 8 & 0xff, 2), hexadecimal(*number & 0xff, 1));
}

}  // namespace ccl::inline v1::detail
