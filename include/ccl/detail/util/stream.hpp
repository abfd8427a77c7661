#pragma once

#include <cstdio>
#include <memory>

#include "../os/file.hpp"

namespace ccl::inline v1::detail {

struct CloseStream {
  void operator()(std::FILE* stream) const noexcept { (void)std::fclose(stream); }
};
using OwnedFile = std::unique_ptr<std::FILE, CloseStream>;

inline OwnedFile open_file(const std::string& path, int flags, mode_t mode = 0666) {
  const int descriptor = ::open(path.c_str(), flags | O_NONBLOCK | O_CLOEXEC | O_NOCTTY, mode);
  if (descriptor < 0) return {};
  OwnedFile file{::fdopen(descriptor, (flags & O_ACCMODE) == O_RDONLY ? "r" : "w")};
  if (!file) ::close(descriptor);
  return file;
}

}  // namespace ccl::inline v1::detail
