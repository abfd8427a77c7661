#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace ccl::emulator {

/// Some bytes of global memory within one aligned word of 8. The memory model works on these.
struct Cell {
  std::uintptr_t address = 0;
  std::size_t bytes = 0;

  [[nodiscard]] std::uintptr_t word() const { return address / 8; }

  [[nodiscard]] bool overlaps(Cell other) const {
    return address < other.address + other.bytes && other.address < address + bytes;
  }

  // Acquire and release: the proxy and other processes really run in parallel, and the CPU must not
  // reorder more than the emulator has chosen to.
  [[nodiscard]] std::uint64_t read() const {
    if (bytes == 8) return __atomic_load_n(as<std::uint64_t>(), __ATOMIC_ACQUIRE);
    if (is_aligned_half()) return __atomic_load_n(as<std::uint32_t>(), __ATOMIC_ACQUIRE);
    std::uint64_t value = 0;
    std::memcpy(&value, as<void>(), bytes);
    return value;
  }

  void write(std::uint64_t value) const {
    if (bytes == 8) {
      __atomic_store_n(as<std::uint64_t>(), value, __ATOMIC_RELEASE);
    } else if (is_aligned_half()) {
      __atomic_store_n(as<std::uint32_t>(), static_cast<std::uint32_t>(value), __ATOMIC_RELEASE);
    } else {
      std::memcpy(as<void>(), &value, bytes);
    }
  }

  /// For a cell of 4 or 8 bytes.
  [[nodiscard]] bool compare_exchange(std::uint64_t expected, std::uint64_t value) const {
    if (bytes == 8) return __sync_bool_compare_and_swap(as<std::uint64_t>(), expected, value);
    return __sync_bool_compare_and_swap(as<std::uint32_t>(), static_cast<std::uint32_t>(expected),
                                        static_cast<std::uint32_t>(value));
  }

  /// Writes `value` and returns what was there. The two steps are not one atomic operation.
  [[nodiscard]] std::uint64_t replace(std::uint64_t value) const {
    const std::uint64_t old = read();
    write(value);
    return old;
  }

 private:
  template <class T>
  [[nodiscard]] T* as() const {
    return reinterpret_cast<T*>(address);
  }

  [[nodiscard]] bool is_aligned_half() const { return bytes == 4 && address % 4 == 0; }
};

template <class Visit>
void for_each_cell(const void* first, std::size_t bytes, const Visit& visit) {
  auto address = reinterpret_cast<std::uintptr_t>(first);
  for (const std::uintptr_t end = address + bytes; address < end;) {
    const Cell cell{address, std::min(end - address, 8 - address % 8)};
    visit(cell);
    address += cell.bytes;
  }
}

}  // namespace ccl::emulator
