#pragma once

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <string>
#include <string_view>

#include "../../result.hpp"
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
  const std::unique_ptr<void, int (*)(iconv_t)> converter{opened, &::iconv_close};
  std::string utf8(2 * bytes.size(), '\0');
  char* in = const_cast<char*>(bytes.data()) + 2;
  char* out = utf8.data();
  std::size_t in_left = bytes.size() - 2;
  std::size_t out_left = utf8.size();
  if (::iconv(converter.get(), &in, &in_left, &out, &out_left) != 0 && errno == EILSEQ) {
    return invalid_argument("{}:{}: the file is not valid UTF-16", path,
                            1 + std::count(utf8.data(), out, '\n'));
  }
  // Half a character at the end becomes a NUL, which the parsers reject with its line.
  utf8.resize(utf8.size() - out_left + (in_left != 0 ? 1 : 0));
  return utf8;
}

}  // namespace ccl::inline v1::detail
