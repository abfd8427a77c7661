#pragma once

#include <algorithm>

#include "../../result.hpp"
#include "../util/codec.hpp"
#include "../util/siphash.hpp"
#include "../util/text.hpp"

// The format of a UniqueId: a magic number, a version, the payload, zero padding and a checksum.

namespace ccl::inline v1::detail {

using IdBytes = std::array<std::byte, 128>;

inline constexpr std::uint32_t id_magic = 0x446c6363;
inline constexpr std::uint32_t id_version = 3;
inline constexpr std::size_t id_checksum_offset = sizeof(IdBytes) - sizeof(std::uint64_t);
inline constexpr std::size_t max_id_payload =
    id_checksum_offset - sizeof id_magic - sizeof id_version;

/// Detects accidents, not forgeries. It is never zero, since zero marks a truncated ID.
inline std::uint64_t id_checksum(const IdBytes& id) {
  return siphash({}, ByteView{id}.first(id_checksum_offset)) | 1U;
}

[[gnu::cold]] inline IdBytes encode_id(ByteView payload, std::uint32_t version = id_version) {
  const Bytes front = Encoder{}.value(id_magic).value(version).raw(payload).take();
  IdBytes id{};
  std::memcpy(id.data(), front.data(), std::min(front.size(), id_checksum_offset));
  const std::uint64_t checksum = id_checksum(id);
  std::memcpy(&id[id_checksum_offset], &checksum, sizeof checksum);
  return id;
}

/// Checks the ID and returns its payload, including the padding.
[[gnu::cold]] inline Result<ByteView> decode_id(const IdBytes& id) {
  if (id == IdBytes{}) {
    return invalid_argument(
        "the ID is empty; make one with UniqueId::generate() and pass it to every rank");
  }
  Decoder in{id};
  const auto magic = in.value<std::uint32_t>();
  const auto version = in.value<std::uint32_t>();
  const ByteView payload = in.raw(max_id_payload);
  const auto checksum = in.value<std::uint64_t>();
  if (magic != id_magic) return invalid_argument("the ID is corrupted, or was not made by ccl");
  if (checksum == 0) return invalid_argument("the ID is cut short; pass on all of its 128 bytes");
  if (checksum != id_checksum(id)) {
    return invalid_argument("the ID is corrupted: its checksum is wrong");
  }
  if (version != id_version) {
    return Error{Errc::mismatch,
                 text("the ID has format version {}, and this rank's ccl reads version {}", version,
                      id_version)};
  }
  return payload;
}

inline constexpr std::string_view id_prefix = "ccl-";
inline constexpr std::string_view id_digits = "0123456789abcdef";

[[gnu::cold]] inline std::string hex_digits_of(ByteView bytes) {
  std::string out;
  for (const std::byte one : bytes) out += text("{:02x}", std::to_integer<unsigned>(one));
  return out;
}

inline std::string id_to_text(const IdBytes& id) {
  return text("{}{}", id_prefix, hex_digits_of(id));
}

/// Ignores surrounding white space, which files and pipes add. An error never quotes the text,
/// since it holds the token.
[[gnu::cold]] inline Result<IdBytes> id_from_text(std::string_view word) {
  constexpr std::string_view space = " \t\r\n";
  word.remove_prefix(std::min(word.find_first_not_of(space), word.size()));
  word = word.substr(0, word.find_last_not_of(space) + 1);

  IdBytes id{};
  const auto malformed = [](std::string_view reason) {
    return invalid_argument(
        "the ID {}; accepted is what UniqueId::to_string() gives, \"{}\" and {} hexadecimal digits",
        reason, id_prefix, 2 * sizeof(IdBytes));
  };
  if (word.empty()) return malformed("is empty");
  if (id_prefix.starts_with(word)) return malformed("is cut short");
  if (!word.starts_with(id_prefix)) return malformed("is corrupted, or was not made by ccl");
  word.remove_prefix(id_prefix.size());
  if (word.find_first_not_of(id_digits) != std::string_view::npos) return malformed("is corrupted");
  if (word.size() != 2 * id.size()) {
    return malformed(word.size() < 2 * id.size() ? "is cut short" : "is too long");
  }
  for (std::size_t i = 0; i < id.size(); ++i) {
    id[i] =
        static_cast<std::byte>(16 * id_digits.find(word[2 * i]) + id_digits.find(word[2 * i + 1]));
  }
  return id;
}

}  // namespace ccl::inline v1::detail
