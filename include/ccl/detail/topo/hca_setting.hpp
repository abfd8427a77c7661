#pragma once

#include "../util/strings.hpp"

namespace ccl::inline v1::detail {

/// Matches an RDMA port against CCL_IB_HCA, which is a comma-separated list of `name[:port]`. Names
/// are prefixes. A leading ^ excludes them, and = asks for exact names. A `port` of 0 means any
/// port of the device.
[[gnu::cold]] inline bool hca_matches(std::string_view setting, std::string_view name,
                                      int port = 0) {
  if (setting.empty()) return true;
  const bool excluding = setting.starts_with('^');
  if (excluding) setting.remove_prefix(1);
  const bool exact = setting.starts_with('=');
  if (exact) setting.remove_prefix(1);
  while (!setting.empty()) {
    std::string_view entry = trimmed(take_until(setting, ','));
    const std::string_view prefix = trimmed(take_until(entry, ':'));
    const auto number = parse_digits(trimmed(take_until(entry, ':')));
    const bool is_named = !prefix.empty() && (exact ? name == prefix : name.starts_with(prefix));
    if (is_named && (!number || (port == 0 ? !excluding : *number == port))) return !excluding;
  }
  return excluding;
}

}  // namespace ccl::inline v1::detail
