#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "../../bytes.hpp"

namespace ccl::inline v1::detail {

using Key = std::array<std::uint64_t, 2>;

/// The state of SipHash-2-4 (Aumasson and Bernstein, 2012) after it has taken in a message.
class SipState {
 public:
  /// `tweak` is what sets the 128-bit variant apart from the 64-bit one.
  [[gnu::noinline]] SipState(const Key& key, std::uint64_t tweak, ByteView message)
      : a_{key[0] ^ 0x736f6d6570736575},
        b_{key[1] ^ 0x646f72616e646f6d ^ tweak},
        c_{key[0] ^ 0x6c7967656e657261},
        d_{key[1] ^ 0x7465646279746573} {
    std::uint64_t word = 0;
    for (std::size_t i = 0; i < message.size(); ++i) {
      word |= std::to_integer<std::uint64_t>(message[i]) << (8 * (i % 8));
      if (i % 8 != 7) continue;
      absorb(word);
      word = 0;
    }
    absorb(word | (std::uint64_t{message.size()} << 56));
  }

  std::uint64_t first_word(std::uint64_t tweak) {
    c_ ^= tweak;
    return squeeze();
  }
  std::uint64_t second_word() {
    b_ ^= 0xdd;
    return squeeze();
  }

 private:
  void absorb(std::uint64_t word) {
    d_ ^= word;
    mix(2);
    a_ ^= word;
  }
  std::uint64_t squeeze() {
    mix(4);
    return a_ ^ b_ ^ c_ ^ d_;
  }
  [[gnu::noinline]] void mix(int rounds) {
    for (int round = 0; round < rounds; ++round) {
      a_ += b_;
      c_ += d_;
      b_ = std::rotl(b_, 13) ^ a_;
      d_ = std::rotl(d_, 16) ^ c_;
      a_ = std::rotl(a_, 32) + d_;
      c_ += b_;
      b_ = std::rotl(b_, 17) ^ c_;
      d_ = std::rotl(d_, 21) ^ a_;
      c_ = std::rotl(c_, 32);
    }
  }

  std::uint64_t a_, b_, c_, d_;
};

inline std::uint64_t siphash(const Key& key, ByteView message) {
  return SipState{key, 0, message}.first_word(0xff);
}

/// SipHash-2-4 with 128 bits of output, which tell nothing about `siphash` of the same input.
inline Key derive_key(const Key& key, ByteView message) {
  SipState state{key, 0xee, message};
  const std::uint64_t first = state.first_word(0xee);
  return {first, state.second_word()};
}

/// Takes the same time wherever the two differ.
inline bool same_key(const Key& left, const Key& right) {
  const volatile std::uint64_t difference = (left[0] ^ right[0]) | (left[1] ^ right[1]);
  return difference == 0;
}

}  // namespace ccl::inline v1::detail
