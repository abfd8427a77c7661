#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace ccl::inline v1 {

using Bytes = std::vector<std::byte>;
using ByteView = std::span<const std::byte>;

}  // namespace ccl::inline v1
