#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "../../bytes.hpp"

namespace ccl::inline v1::detail {

using Key = std::array<std::uint64_t, 2>;

/// Computes SipHash-2-4 (Aumasson and Bernstein, 2012). The 64-bit variant fills only one word.
[[gnu::noinline]] inline Key siphash_words(const Key& key, ByteView message, bool is_128) noexcept {
  std::uint64_t a = key[0] ^ 0x736f6d6570736575;
  std::uint64_t b = key[1] ^ 0x646f72616e646f6d ^ (is_128 ? 0xee : 0);
  std::uint64_t c = key[0] ^ 0x6c7967656e657261;
  std::uint64_t d = key[1] ^ 0x7465646279746573;
  const auto sip_rounds = [&](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      a += b;
      c += d;
      b = std::rotl(b, 13) ^ a;
      d = std::rotl(d, 16) ^ c;
      a = std::rotl(a, 32) + d;
      c += b;
      b = std::rotl(b, 17) ^ c;
      d = std::rotl(d, 21) ^ a;
      c = std::rotl(c, 32);
    }
    return a ^ b ^ c ^ d;
  };
  for (std::size_t start = 0; start <= message.size(); start += 8) {
    // The last word has the remaining bytes, and the length in its top byte.
    std::uint64_t word = start + 8 > message.size() ? std::uint64_t{message.size()} << 56 : 0;
    for (std::size_t i = 0; i < 8 && start + i < message.size(); ++i)
      word |= std::to_integer<std::uint64_t>(message[start + i]) << (8 * i);
    d ^= word;
    sip_rounds(2);
    a ^= word;
  }
  c ^= is_128 ? 0xee : 0xff;
  const std::uint64_t first = sip_rounds(4);
  b ^= 0xdd;
  return {first, is_128 ? sip_rounds(4) : 0};
}

inline std::uint64_t siphash(const Key& key, ByteView message) {
  return siphash_words(key, message, false)[0];
}

/// The result reveals nothing about `siphash` of the same input.
inline Key derive_key(const Key& key, ByteView message) {
  return siphash_words(key, message, true);
}

/// Compares two keys in constant time.
inline bool same_key(const Key& left, const Key& right) {
  const volatile std::uint64_t difference = (left[0] ^ right[0]) | (left[1] ^ right[1]);
  return difference == 0;
}

}  // namespace ccl::inline v1::detail
