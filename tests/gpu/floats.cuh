#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "support.cuh"

// Buffers of equal floats, for tests that are not about the arithmetic.
namespace ccl::testing {

/// LL in one hop, LL in two, and zero copy.
inline constexpr std::size_t small = 5;
inline constexpr std::size_t medium = is_emulated ? 8'000 : 100'000;
inline constexpr std::size_t large = is_emulated ? 100'001 : 3'000'001;
inline constexpr std::size_t room = 4 * large * sizeof(float);

inline std::span<float> filled(const Workbench& bench, std::size_t count, int value,
                               std::size_t first = 0) {
  return bench.upload(std::vector<float>(count, static_cast<float>(value)), first);
}

inline void expect_all(const Workbench& bench, std::span<float> buffer, int value) {
  expect(bench.download(buffer) == std::vector<float>(buffer.size(), static_cast<float>(value)),
         ccl::detail::text("{} times {}", buffer.size(), value));
}

inline void expect_poison(const Workbench& bench, std::span<float> buffer) {
  const std::span<std::byte> bytes = std::as_writable_bytes(buffer);
  expect(bench.download(bytes) == Bytes(bytes.size(), std::byte{0xff}), "0xFF in every byte");
}

inline void expect_error(const ccl::Error& error, Errc code, std::string_view words) {
  expect(error.code() == code && std::string_view{error.what()}.find(words) != std::string::npos,
         ccl::detail::text("{} with '{}', not {}: {}", to_string(code), words,
                           to_string(error.code()), error.what()));
}

}  // namespace ccl::testing
