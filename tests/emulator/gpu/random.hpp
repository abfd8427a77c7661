#pragma once

#include <cstdint>

namespace ccl::emulator {

/// SplitMix64. Every block has its own and asks it at each store, so it must be small and quick.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_{seed} {}

  std::uint64_t next() {
    std::uint64_t bits = state_ += 0x9e3779b97f4a7c15U;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
    return bits ^ bits >> 31;
  }

  /// `limit` is less than 2^32.
  std::uint64_t below(std::uint64_t limit) { return (next() >> 32) * limit >> 32; }
  bool one_in(std::uint64_t count) { return below(count) == 0; }

  /// Returns a generator that depends only on this one's state and on `key`.
  [[nodiscard]] Random fork(std::uint64_t key) const {
    return Random{Random{state_ ^ Random{key}.next()}.next()};
  }

 private:
  std::uint64_t state_;
};

}  // namespace ccl::emulator
