#pragma once

#include "../util/text.hpp"

namespace ccl::inline v1::detail {

/// Removes the first UTF-8 character of `rest`, and returns its code point. If there is no valid
/// one, it removes one byte and returns a negative number.
inline int take_code_point(std::string_view& rest) {
  const auto lead = static_cast<unsigned char>(rest.front());
  rest.remove_prefix(1);
  if (lead < 0x80) return lead;
  const std::size_t more = lead >= 0xF0 ? 3 : (lead >= 0xE0 ? 2 : 1);
  if (lead < 0xC2 || lead > 0xF4 || rest.size() < more) return -1;
  int code = lead & 0x3F >> more;
  for (const char next : rest.substr(0, more)) {
    if ((next & 0xC0) != 0x80) return -1;
    code = code << 6 | (next & 0x3F);
  }
  const bool is_overlong = more > 1 && code < (more == 2 ? 0x800 : 0x10000);
  if (is_overlong || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) return -1;
  rest.remove_prefix(more);
  return code;
}

/// Returns whether a character controls a terminal, breaks a line or changes the text's direction.
constexpr bool is_control(int code) {
  return code < 0x20 || (code >= 0x7F && code <= 0x9F) || code == 0x61C || code == 0x200E ||
         code == 0x200F || (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
}

/// Makes a name or a path safe to show. Control characters become JSON's escapes, and so do bytes
/// that are not UTF-8. With `as_json`, the result is a JSON string.
[[gnu::cold]] inline std::string escaped(std::string_view raw, bool as_json = false) {
  constexpr int replacement_character = 0xFFFD;
  std::string out = as_json ? "\"" : "";
  while (!raw.empty()) {
    const char* const first = raw.data();
    const int code = take_code_point(raw);
    if (is_control(code)) {
      out += text("\\u{:04x}", code < 0 ? replacement_character : code);
      continue;
    }
    if (as_json && (code == '"' || code == '\\')) out += '\\';
    out.append(first, static_cast<std::size_t>(raw.data() - first));
  }
  if (as_json) out += '"';
  return out;
}

}  // namespace ccl::inline v1::detail
