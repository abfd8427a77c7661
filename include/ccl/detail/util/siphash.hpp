#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "../../bytes.hpp"

namespace ccl::inline v1::detail {

using Key = std::array<std::uint64_t, 2>;

/// The state of SipHash-2-4 (Aumasson and Bernstein, 2012) after it has absorbed a message.
class SipState {
 public:
  /// `tweak` distinguishes the 128-bit variant from the 64-bit one.
  [[gnu::noinline]] SipState(const Key& key, std::uint64_t tweak, ByteView message)
      : v0_{key[0] ^ 0x736f6d6570736575},
        v1_{key[1] ^ 0x646f72616e646f6d ^ tweak},
        v2_{key[0] ^ 0x6c7967656e657261},
        v3_{key[1] ^ 0x7465646279746573} {
    std::uint64_t word = 0;
    for (std::size_t i = 0; i < message.size(); ++i) {
      word |= std::to_integer<std::uint64_t>(message[i]) << (8 * (i % 8));
      if (i % 8 != 7) continue;
      compress(word);
      word = 0;
    }
    compress(word | (std::uint64_t{message.size()} << 56));
  }

  std::uint64_t first_word(std::uint64_t tweak) {
    v2_ ^= tweak;
    return finalize();
  }
  std::uint64_t second_word() {
    v1_ ^= 0xdd;
    return finalize();
  }

 private:
  void compress(std::uint64_t word) {
    v3_ ^= word;
    sip_rounds(2);
    v0_ ^= word;
  }
  std::uint64_t finalize() {
    sip_rounds(4);
    return v0_ ^ v1_ ^ v2_ ^ v3_;
  }
  [[gnu::noinline]] void sip_rounds(int rounds) {
    for (int round = 0; round < rounds; ++round) {
      v0_ += v1_;
      v2_ += v3_;
      v1_ = std::rotl(v1_, 13) ^ v0_;
      v3_ = std::rotl(v3_, 16) ^ v2_;
      v0_ = std::rotl(v0_, 32) + v3_;
      v2_ += v1_;
      v1_ = std::rotl(v1_, 17) ^ v2_;
      v3_ = std::rotl(v3_, 21) ^ v0_;
      v2_ = std::rotl(v2_, 32);
    }
  }

  std::uint64_t v0_, v1_, v2_, v3_;
};

inline std::uint64_t siphash(const Key& key, ByteView message) {
  return SipState{key, 0, message}.first_word(0xff);
}

/// Returns the 128-bit SipHash-2-4, which reveals nothing about `siphash` of the same input.
inline Key derive_key(const Key& key, ByteView message) {
  SipState state{key, 0xee, message};
  const std::uint64_t first = state.first_word(0xee);
  return {first, state.second_word()};
}

/// Compares two keys in constant time.
inline bool same_key(const Key& left, const Key& right) {
  const volatile std::uint64_t difference = (left[0] ^ right[0]) | (left[1] ^ right[1]);
  return difference == 0;
}

}  // namespace ccl::inline v1::detail
