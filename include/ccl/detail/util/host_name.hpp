#pragma once

#include <unistd.h>

#include <array>
#include <string>

namespace ccl::inline v1::detail {

inline std::string own_host_name() {
  std::array<char, 256> name{};
  return ::gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "unknown";
}

/// Up to its first dot.
inline std::string short_host_name() {
  const std::string full = own_host_name();
  return full.substr(0, full.find('.'));
}

}  // namespace ccl::inline v1::detail
