#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace ccl::inline v1::detail {

inline void append_utf8(std::string& out, unsigned code) {
  if (code < 0x80U) {
    out += static_cast<char>(code);
    return;
  }
  unsigned following = 1;
  if (code >= 0x800U) following = 2;
  if (code >= 0x10000U) following = 3;
  out += static_cast<char>((0xFF80U >> following) | (code >> (6 * following)));
  while (following-- > 0) out += static_cast<char>(0x80U | ((code >> (6 * following)) & 0x3FU));
}

/// A text file without its byte order mark, converted if that says UTF-16, as Windows tools write.
/// Half a character at the end becomes a NUL, which no parser accepts.
inline std::string to_utf8(std::string_view bytes) {
  if (bytes.starts_with("\xEF\xBB\xBF")) return std::string{bytes.substr(3)};
  const bool little_endian = bytes.starts_with("\xFF\xFE");
  if (!little_endian && !bytes.starts_with("\xFE\xFF")) return std::string{bytes};

  const auto unit = [&](std::size_t at) {
    if (at + 1 >= bytes.size()) return 0U;
    const unsigned first = static_cast<unsigned char>(bytes[at]);
    const unsigned second = static_cast<unsigned char>(bytes[at + 1]);
    return little_endian ? (second << 8U) | first : (first << 8U) | second;
  };
  std::string out;
  for (std::size_t at = 2; at < bytes.size(); at += 2) {
    unsigned code = unit(at);
    if ((code & 0xFC00U) == 0xD800U && (unit(at + 2) & 0xFC00U) == 0xDC00U) {
      at += 2;
      code = 0x10000U + ((code & 0x3FFU) << 10U) + (unit(at) & 0x3FFU);
    }
    append_utf8(out, code);
  }
  return out;
}

}  // namespace ccl::inline v1::detail
