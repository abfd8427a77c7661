#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "../util/text.hpp"
#include "../util/words.hpp"

namespace ccl::inline v1::detail {

/// Parses `domain:bus:device.function` into a number that sorts as the addresses do. It accepts any
/// letter case and any number of leading zeros, since sysfs, CUDA and NVML differ in those.
[[gnu::cold]] inline std::optional<std::uint64_t> parse_bus_id(std::string_view id) noexcept {
  std::uint64_t number = 0;
  std::int64_t max_field = 0xffffffff;
  for (const char separator : {':', ':', '.', '\0'}) {
    const auto field = parse_digits(separator == '\0' ? id : take_until(id, separator), 16);
    if (!field || *field > max_field) return {};
    number = number << 8 | static_cast<std::uint64_t>(*field);
    max_field = 0xff;
  }
  return number;
}

/// Spells a bus ID as sysfs does. Any other text is returned unchanged.
[[gnu::cold]] inline std::string canonical_bus_id(std::string_view id) {
  const std::optional<std::uint64_t> number = parse_bus_id(id);
  if (!number) return std::string{id};
  return text("{:04x}:{:02x}:{:02x}.{:x}", *number >> 24, *number >> 16 & 0xff, *number >> 8 & 0xff,
              *number & 0xff);
}

}  // namespace ccl::inline v1::detail
