#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#if defined(__CUDACC__)
#define BENCH_HOST_DEVICE __host__ __device__
#else
#define BENCH_HOST_DEVICE
#endif

namespace bench {

enum class Reduction { sum, prod, min, max, avg };

/// An output is filled with this byte before a checked call. No type reads it as a valid result.
inline constexpr int poison_byte = 0xff;

/// Every rank's input, as a function of the index, and from it the right result. The values are
/// pseudo-random whole numbers, small enough that any order of reduction is exact.
struct Pattern {
  Reduction reduction = Reduction::sum;
  int ranks = 1;
  std::uint32_t seed = 0;
  /// The element type holds every whole number below 2^digits. At most 24.
  int digits = 24;
  bool integral = false;

  /// One rank's input, for `fill`.
  struct Input;
  /// A range of the reduction or of one rank's input, for `count_wrong`.
  struct Part;

  [[nodiscard]] BENCH_HOST_DEVICE std::uint32_t input(int rank, std::size_t index) const {
    return contribution(rank, hash(index));
  }

  [[nodiscard]] BENCH_HOST_DEVICE double reduced(std::size_t index) const {
    const std::uint32_t bits = hash(index);
    std::uint32_t total = contribution(0, bits);
    for (int rank = 1; rank < ranks; ++rank) total = combine(total, contribution(rank, bits));
    if (reduction != Reduction::avg) return total;
    if (!integral) return static_cast<double>(total) / ranks;
    const std::uint32_t truncated = total / static_cast<std::uint32_t>(ranks);
    return truncated;
  }

  /// Only a floating-point mean may be inexact, by a rounding for each rank.
  [[nodiscard]] BENCH_HOST_DEVICE bool accepts(double actual, double expected) const {
    if (reduction != Reduction::avg || integral) return actual == expected;
    const double slack = expected * (ranks + 1) / (1 << digits);
    return actual >= expected - slack && actual <= expected + slack;
  }

 private:
  [[nodiscard]] BENCH_HOST_DEVICE std::uint32_t hash(std::size_t index) const {
    const std::uint64_t mixed = (index + (std::uint64_t{seed} << 40) + 1) * 0x9e3779b97f4a7c15;
    return static_cast<std::uint32_t>(((mixed ^ (mixed >> 32)) * 0xd6e8feb86659fd93) >> 32);
  }

  [[nodiscard]] BENCH_HOST_DEVICE std::uint32_t contribution(int rank, std::uint32_t bits) const {
    const auto me = static_cast<std::uint32_t>(rank);
    const auto size = static_cast<std::uint32_t>(ranks);
    const std::uint64_t own = (bits ^ ((me + 1) * 0x9e3779b9U)) * 0x85ebca6bU;
    if (reduction == Reduction::prod) {
      // Two ranks, which change with the index, give 2 to 9; the others give 1.
      return (bits % size + me) % size < 2 ? 2 + static_cast<std::uint32_t>(own >> 29) : 1;
    }
    // Each rank has an equal share of the type's range, or 0 and 1 where that is too little.
    const std::uint32_t largest = (1U << digits) - 1;
    if (me >= largest) return 0;
    const std::uint32_t share = size > largest ? 1 : largest / size;
    return static_cast<std::uint32_t>((own * (share + 1)) >> 32);
  }

  [[nodiscard]] BENCH_HOST_DEVICE std::uint32_t combine(std::uint32_t a, std::uint32_t b) const {
    if (reduction == Reduction::prod) return a * b;
    if (reduction == Reduction::min) return a < b ? a : b;
    if (reduction == Reduction::max) return a < b ? b : a;
    return a + b;
  }
};

struct Pattern::Input {
  Pattern pattern;
  int rank;

  template <class T>
  [[nodiscard]] BENCH_HOST_DEVICE T at(std::size_t index) const {
    return static_cast<T>(static_cast<float>(pattern.input(rank, index)));
  }
};

/// The 16-bit floats convert through `float` only.
template <class T>
BENCH_HOST_DEVICE double to_double(T element) {
  if constexpr (std::is_arithmetic_v<T>) {
    return static_cast<double>(element);
  } else {
    return static_cast<double>(static_cast<float>(element));
  }
}

struct Pattern::Part {
  static constexpr int every_rank = -1;

  Pattern pattern;
  /// The rank whose input it is, or `every_rank` for the reduction.
  int source;
  /// The index in the input at which it begins.
  std::size_t first;

  [[nodiscard]] BENCH_HOST_DEVICE bool accepts(double actual, std::size_t index) const {
    if (source != every_rank) return actual == pattern.input(source, first + index);
    return pattern.accepts(actual, pattern.reduced(first + index));
  }
};

}  // namespace bench
