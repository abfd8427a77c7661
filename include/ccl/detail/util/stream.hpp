#pragma once

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <string>
#include <string_view>

#include "deadline.hpp"

// Any path may be a pipe whose other end never comes, so each wait here has a deadline. Failures
// are errno values, and ETIMEDOUT at the deadline.

namespace ccl::inline v1::detail {

struct CloseStream {
  void operator()(std::FILE* stream) const noexcept { (void)std::fclose(stream); }
};

/// Owns a C stream.
using OwnedFile = std::unique_ptr<std::FILE, CloseStream>;

/// Never blocks, and nor does the file. Sets errno if it fails.
inline OwnedFile open_file(const std::string& path, int flags, mode_t mode = 0666) {
  const int descriptor = ::open(path.c_str(), flags | O_NONBLOCK | O_CLOEXEC | O_NOCTTY, mode);
  if (descriptor < 0) return {};
  OwnedFile file{::fdopen(descriptor, (flags & O_ACCMODE) == O_RDONLY ? "r" : "w")};
  if (!file) ::close(descriptor);
  return file;
}

/// False if the deadline comes first.
inline bool await_file(int descriptor, short events, Clock::time_point deadline) {
  pollfd file{descriptor, events, 0};
  do {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    const auto pause = static_cast<int>(std::clamp<std::int64_t>(left.count(), 0, 60'000));
    if (::poll(&file, 1, pause) > 0) return true;
  } while (Clock::now() < deadline);
  return false;
}

/// Appends at most `limit` bytes of a file to `contents`.
inline int read_file_start(const std::string& path, std::size_t limit, std::string& contents,
                           Clock::time_point deadline = deadline_after(default_timeout)) {
  const OwnedFile file = open_file(path, O_RDONLY);
  if (!file) return errno;
  const int descriptor = ::fileno(file.get());
  std::array<char, 4096> chunk{};
  while (limit > 0) {
    // Before reading, since a pipe that has had no writer yet reads as empty.
    if (!await_file(descriptor, POLLIN, deadline)) return ETIMEDOUT;
    const ssize_t count = ::read(descriptor, chunk.data(), std::min(limit, chunk.size()));
    if (count == 0) break;
    if (count > 0) {
      contents.append(chunk.data(), static_cast<std::size_t>(count));
      limit -= static_cast<std::size_t>(count);
    } else if (errno != EINTR && (errno != EAGAIN || Clock::now() >= deadline)) {
      return errno;
    }
  }
  return 0;
}

/// Creates the file, or waits for a pipe's reader. `flags` is O_APPEND or O_TRUNC. Sets errno if
/// it fails.
inline OwnedFile open_for_writing(const std::string& path, int flags, Clock::time_point deadline) {
  while (true) {
    OwnedFile file = open_file(path, O_WRONLY | O_CREAT | flags);
    struct stat status{};
    if (file || errno != ENXIO || ::stat(path.c_str(), &status) != 0 || !S_ISFIFO(status.st_mode)) {
      return file;
    }
    if (Clock::now() >= deadline) {
      errno = ETIMEDOUT;
      return {};
    }
    (void)::poll(nullptr, 0, 10);
  }
}

/// A pipe that has lost its reader, or a file at `ulimit -f`, gives an error and not the signal
/// that would end the process.
inline int write_all(int descriptor, std::string_view data, Clock::time_point deadline) {
  sigset_t signals;
  sigset_t before;
  ::sigemptyset(&signals);
  ::sigaddset(&signals, SIGPIPE);
  ::sigaddset(&signals, SIGXFSZ);
  ::pthread_sigmask(SIG_BLOCK, &signals, &before);
  int failure = 0;
  while (!data.empty() && failure == 0) {
    const ssize_t written = ::write(descriptor, data.data(), data.size());
    if (written > 0) {
      data.remove_prefix(static_cast<std::size_t>(written));
    } else if (written < 0 && errno == EAGAIN) {
      if (!await_file(descriptor, POLLOUT, deadline)) failure = ETIMEDOUT;
    } else if (written == 0 || errno != EINTR) {
      failure = written == 0 ? EIO : errno;
    }
  }
  if (failure == EPIPE || failure == EFBIG) {
    ::sigdelset(&signals, failure == EPIPE ? SIGXFSZ : SIGPIPE);
    const timespec at_once{};
    (void)::sigtimedwait(&signals, nullptr, &at_once);
  }
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return failure;
}

/// Like `system_error`, for a failure of the functions above.
template <class... Args>
Error file_error(int cause, Format<Args...> format, const Args&... args) {
  if (cause != ETIMEDOUT) return system_error(cause, format, args...);
  return {Errc::system,
          text(format, args...) + ": its other end did not finish within the timeout"};
}

}  // namespace ccl::inline v1::detail
