#pragma once

#include <string_view>

namespace ccl::inline v1 {

inline constexpr std::string_view version = "0.1.0";

}  // namespace ccl::inline v1
