#include <array>
#include <ccl/detail/os/random.hpp>
#include <ccl/detail/util/codec.hpp>
#include <ccl/detail/util/siphash.hpp>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "support/catch.hpp"

namespace {

using namespace ccl;
using namespace ccl::detail;

// The authors' vectors use the key 00 01 .. 0f and the messages 00 01 .. of each length.
constexpr Key reference_key{0x0706050403020100, 0x0f0e0d0c0b0a0908};

Bytes counting(std::size_t size) {
  Bytes out(size);
  for (std::size_t i = 0; i < size; ++i) out[i] = static_cast<std::byte>(i);
  return out;
}

}  // namespace

TEST_CASE("siphash gives the published SipHash-2-4 values", "[siphash]") {
  constexpr std::array<std::pair<std::size_t, std::uint64_t>, 8> vectors{{
      {0, 0x726fdb47dd0e0e31},
      {1, 0x74f839c593dc67fd},
      {2, 0x0d6c8009d9a94f5a},
      {7, 0xab0200f58b01d137},
      {8, 0x93f5f5799a932462},
      {15, 0xa129ca6149be45e5},
      {16, 0x3f2acc7f57c29bdb},
      {63, 0x958a324ceb064572},
  }};
  for (const auto& vector : vectors) {
    CAPTURE(vector.first);
    CHECK(siphash(reference_key, counting(vector.first)) == vector.second);
  }
}

TEST_CASE("derive_key gives the published 128-bit values", "[siphash]") {
  CHECK(derive_key(reference_key, counting(0)) == Key{0xe6a825ba047f81a3, 0x930255c71472f66d});
  CHECK(derive_key(reference_key, counting(1)) == Key{0x44af996bd8c187da, 0x45fc229b11597634});
}

TEST_CASE("every bit of a key counts", "[siphash]") {
  CHECK(same_key(reference_key, reference_key));
  for (std::size_t bit = 0; bit < 128; ++bit) {
    Key other = reference_key;
    other[bit / 64] ^= std::uint64_t{1} << (bit % 64);
    CHECK_FALSE(same_key(other, reference_key));
    CHECK(derive_key(other, bytes_of("label")) != derive_key(reference_key, bytes_of("label")));
  }
}

TEST_CASE("random keys differ in both halves", "[siphash]") {
  const Result<Key> first = random_key();
  const Result<Key> second = random_key();
  REQUIRE((first && second));
  CHECK((*first)[0] != (*second)[0]);
  CHECK((*first)[1] != (*second)[1]);
}
