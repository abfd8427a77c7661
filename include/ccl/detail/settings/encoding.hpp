#pragma once

#include <iconv.h>

#include <cstring>

#include "../../result.hpp"
#include "../util/function.hpp"
#include "../util/text.hpp"

namespace ccl::inline v1::detail {

/// Returns a text file as UTF-8 without a byte order mark. It is converted if its mark says UTF-16,
/// which Windows tools write. `path` is only for messages.
[[gnu::cold]] inline Result<std::string> to_utf8(std::string_view bytes, std::string_view path) {
  const bool little_endian = bytes.starts_with("\xFF\xFE");
  if (!little_endian && !bytes.starts_with("\xFE\xFF"))
    return std::string{bytes.substr(bytes.starts_with("\xEF\xBB\xBF") ? 3 : 0)};

  iconv_t opened = ::iconv_open("UTF-8", little_endian ? "UTF-16LE" : "UTF-16BE");
  if (opened == reinterpret_cast<iconv_t>(-1)) {
    if (errno != EINVAL) return system_error(errno, "cannot convert {} from UTF-16", path);
    return invalid_argument(
        "{}:1: the file is UTF-16, but iconv cannot load its gconv module; save the file as UTF-8",
        path);
  }
  const ScopeExit close_converter{[opened] { ::iconv_close(opened); }};
  std::string utf16{bytes.substr(2)};
  std::string utf8(2 * utf16.size(), '\0');
  char* in = utf16.data();
  char* out = utf8.data();
  std::size_t in_left = utf16.size();
  std::size_t out_left = utf8.size();
  // An unpaired surrogate becomes U+FFFD, so that one in a comment does no harm.
  while (::iconv(opened, &in, &in_left, &out, &out_left) != 0 && errno == EILSEQ)
    std::memcpy(in, little_endian ? "\xFD\xFF" : "\xFF\xFD", 2);
  // Half a character at the end becomes a NUL, which the parsers reject with its line.
  utf8.resize(utf8.size() - out_left + (in_left != 0 ? 1 : 0));
  return utf8;
}

}  // namespace ccl::inline v1::detail
