#pragma once

#include <cstdint>
#include <cstring>
#include <span>

#include "pattern.hpp"

namespace bench {

/// Writes and checks a pattern in host memory. `DeviceData` has the same members.
struct HostData {
  template <class T>
  static void fill(std::span<T> elements, const Pattern::Input input) {
    for (std::size_t i = 0; i < elements.size(); ++i) elements[i] = input.at<T>(i);
  }

  static void poison(std::span<std::byte> bytes) {
    std::memset(bytes.data(), poison_byte, bytes.size());
  }

  template <class T, class Expected>
  static std::uint64_t count_wrong(std::span<T> elements, const Expected expected) {
    std::uint64_t wrong = 0;
    for (std::size_t i = 0; i < elements.size(); ++i) {
      if (!expected.accepts(to_double(elements[i]), i)) ++wrong;
    }
    return wrong;
  }
};

}  // namespace bench
