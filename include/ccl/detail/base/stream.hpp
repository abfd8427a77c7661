#pragma once

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <memory>
#include <string>

namespace ccl::inline v1::detail {

struct CloseStream {
  void operator()(std::FILE* stream) const noexcept { (void)std::fclose(stream); }
};

/// Owns a C stream.
using OwnedFile = std::unique_ptr<std::FILE, CloseStream>;

/// Appends at most `limit` bytes of a file to `contents`. Returns 0, or an errno value.
inline int read_file_start(const std::string& path, std::size_t limit, std::string& contents) {
  const OwnedFile stream{std::fopen(path.c_str(), "re")};
  if (!stream) return errno;
  std::array<char, 4096> chunk{};
  while (limit > 0 && std::feof(stream.get()) == 0) {
    const std::size_t count =
        std::fread(chunk.data(), 1, limit < chunk.size() ? limit : chunk.size(), stream.get());
    if (std::ferror(stream.get()) != 0) {
      if (errno != EINTR) return errno;
      std::clearerr(stream.get());
    }
    contents.append(chunk.data(), count);
    limit -= count;
  }
  return 0;
}

}  // namespace ccl::inline v1::detail
