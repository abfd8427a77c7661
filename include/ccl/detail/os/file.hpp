#pragma once

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/stat.h>

#include <array>
#include <csignal>

#include "../../result.hpp"
#include "../util/deadline.hpp"
#include "descriptor.hpp"

// These functions read and write files. Any path may be a pipe whose other end is never opened, so
// every wait has a deadline. A failure is an errno value, which is ETIMEDOUT at the deadline.

namespace ccl::inline v1::detail {

/// Opens a file without blocking. Sets errno on failure.
inline Descriptor open_path(const std::string& path, int flags, mode_t mode = 0666) {
  return Descriptor{::open(path.c_str(), flags | O_NONBLOCK | O_CLOEXEC | O_NOCTTY, mode)};
}

/// Waits for poll events. Returns false if the deadline comes first.
inline bool poll_until(int fd, short events, Clock::time_point deadline) {
  pollfd file{fd, events, 0};
  do {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    const auto wait_ms = static_cast<int>(std::clamp<std::int64_t>(left.count(), 0, 60'000));
    if (::poll(&file, 1, wait_ms) > 0) return true;
  } while (Clock::now() < deadline);
  return false;
}

/// Appends at most `limit` bytes of a file to `contents`.
inline int read_file(const std::string& path, std::size_t limit, std::string& contents,
                     Clock::time_point deadline = deadline_after(default_timeout)) {
  const Descriptor file = open_path(path, O_RDONLY);
  if (!file) return errno;
  std::array<char, 4096> chunk{};
  while (limit > 0) {
    // The poll comes first, since a pipe that has had no writer yet reads as empty.
    if (!poll_until(file.get(), POLLIN, deadline)) return ETIMEDOUT;
    const ssize_t count = ::read(file.get(), chunk.data(), std::min(limit, chunk.size()));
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

/// Reads a file of /proc or /sys, where a missing file is no error.
inline std::string read_or_empty(const std::string& path, std::size_t limit) {
  std::string contents;
  read_file(path, limit, contents);
  return contents;
}

/// Creates a file, or waits for a pipe's reader. `flags` is O_APPEND or O_TRUNC. Sets errno on
/// failure.
inline Descriptor open_for_writing(const std::string& path, int flags, Clock::time_point deadline) {
  while (true) {
    Descriptor file = open_path(path, O_WRONLY | O_CREAT | flags);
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

/// Writes all of `data`. A broken pipe, or a file that reaches `ulimit -f`, gives an error here
/// instead of the signal that would end the process.
inline int write_all(int fd, std::string_view data, Clock::time_point deadline) {
  sigset_t signals;
  sigset_t old_mask;
  ::sigemptyset(&signals);
  ::sigaddset(&signals, SIGPIPE);
  ::sigaddset(&signals, SIGXFSZ);
  ::pthread_sigmask(SIG_BLOCK, &signals, &old_mask);
  int failure = 0;
  while (!data.empty() && failure == 0) {
    const ssize_t written = ::write(fd, data.data(), data.size());
    if (written > 0) {
      data.remove_prefix(static_cast<std::size_t>(written));
    } else if (written < 0 && errno == EAGAIN) {
      if (!poll_until(fd, POLLOUT, deadline)) failure = ETIMEDOUT;
    } else if (written == 0 || errno != EINTR) {
      failure = written == 0 ? EIO : errno;
    }
  }
  if (failure == EPIPE || failure == EFBIG) {
    ::sigdelset(&signals, failure == EPIPE ? SIGXFSZ : SIGPIPE);
    const timespec no_wait{};
    (void)::sigtimedwait(&signals, nullptr, &no_wait);
  }
  ::pthread_sigmask(SIG_SETMASK, &old_mask, nullptr);
  return failure;
}

/// Like `system_error`, for a failure of the functions above.
[[gnu::cold]] inline Error file_error(int cause, std::string_view what) {
  if (cause != ETIMEDOUT) return system_error(cause, "{}", what);
  return {Errc::system, text("{}: its other end did not finish within the timeout", what)};
}

/// Replaces the contents of a file that the user has named.
[[gnu::cold]] inline MaybeError write_file(const std::string& path, std::string_view contents,
                                           std::chrono::milliseconds timeout = default_timeout) {
  const Clock::time_point deadline = deadline_after(timeout);
  const Descriptor file = open_for_writing(path, O_TRUNC, deadline);
  const int cause = file ? write_all(file.get(), contents, deadline) : errno;
  if (cause == 0) return {};
  return invalid_argument("{}", file_error(cause, text("cannot write {}", path)).what());
}

}  // namespace ccl::inline v1::detail
