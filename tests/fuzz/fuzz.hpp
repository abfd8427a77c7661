#pragma once

#include <ccl/bytes.hpp>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace ccl::testing {

struct FuzzInput {
  const std::uint8_t* data;
  std::size_t size;

  [[nodiscard]] ByteView bytes() const { return {reinterpret_cast<const std::byte*>(data), size}; }
  [[nodiscard]] std::string_view words() const {
    return {reinterpret_cast<const char*>(data), size};
  }
};

inline void insist(bool holds) {
  if (!holds) __builtin_trap();
}

}  // namespace ccl::testing

// clang-tidy reads all fuzzers as one file.
#if defined(__clang_analyzer__)
#define CCL_FUZZ_WITH(check) [[maybe_unused]] constexpr auto entry = &(check);
#else
#define CCL_FUZZ_WITH(check)                                                          \
  extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) { \
    check({data, size});                                                              \
    return 0;                                                                         \
  }
#endif
