#pragma once

#include <string_view>

// If `LogLevel::version` came second, GCC would warn that it shadows the constant below.
#include "config.hpp"

namespace ccl::inline v1 {

inline constexpr std::string_view version = "0.1.0";

}  // namespace ccl::inline v1
