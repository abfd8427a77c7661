#pragma once

#include <poll.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <ccl/detail/os/address.hpp>
#include <ccl/detail/os/socket.hpp>
#include <chrono>
#include <csignal>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <random>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "catch.hpp"

namespace ccl::testing {

template <class T>
T value_of(Result<T> result) {
  if (!result) throw Error{result.error()};
  return std::move(*result);
}

inline Result<detail::SocketAddress> parse_address(std::string_view written) {
  const Result<detail::HostPort> parts = detail::parse_host_port(written);
  if (!parts) return parts.error();
  return detail::resolve_address(*parts);
}

inline bool mentions(const Error& error, std::string_view words) {
  return std::string_view{error.what()}.find(words) != std::string_view::npos;
}

inline Bytes to_bytes(std::string_view words) {
  const ByteView view = detail::bytes_of(words);
  return {view.begin(), view.end()};
}

inline Bytes random_bytes(std::mt19937& random, std::size_t size) {
  Bytes out(size);
  for (std::byte& item : out) item = static_cast<std::byte>(random());
  return out;
}

/// Loopback in each IP family that this host has, with port 0.
inline std::vector<detail::SocketAddress> loopback_addresses() {
  std::vector<detail::SocketAddress> usable;
  for (const char* written : {"127.0.0.1:1", "[::1]:1"}) {
    const detail::SocketAddress address = value_of(parse_address(written)).with_port(0);
    if (detail::listen_on(address)) usable.push_back(address);
  }
  return usable;
}

/// Returns the loopback addresses, and a unix name for the kernel to pick.
inline std::vector<detail::SocketAddress> local_addresses() {
  std::vector<detail::SocketAddress> usable = loopback_addresses();
  usable.push_back(detail::SocketAddress::unix_name(""));
  return usable;
}

/// A port that refuses connections and is handed to no other program, but can be listened on.
class ReservedPort {
 public:
  explicit ReservedPort(const detail::SocketAddress& host = detail::SocketAddress::loopback())
      : socket_{detail::open_socket(host).socket} {
    if (::bind(socket_.get(), host.native(), host.native_size()) != 0) {
      throw detail::system_error(errno, "cannot reserve a port");
    }
  }

  [[nodiscard]] detail::SocketAddress address() const {
    return detail::local_address(socket_.get());
  }

 private:
  detail::Descriptor socket_;
};

/// Connects without authenticating.
inline detail::Descriptor connect_plainly(const detail::SocketAddress& address) {
  detail::SocketAttempt attempt = detail::connect_to(address);
  if (!attempt.socket) throw detail::system_error(attempt.failure, "cannot connect");
  pollfd writable{attempt.socket.get(), POLLOUT, 0};
  ::poll(&writable, 1, 5000);
  return std::move(attempt.socket);
}

inline bool eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{20};
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds{2});
  }
  return true;
}

inline std::ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator{"/proc/self/fd"}, {});
}

inline bool no_root_runs() {
  for (const auto& task : std::filesystem::directory_iterator{"/proc/self/task"}) {
    std::string name;
    std::ifstream{task.path() / "comm"} >> name;
    if (name == "ccl-root") return false;
  }
  return true;
}

inline bool limit_descriptors(rlim_t count) {
  const rlimit limit{count, count};
  return ::setrlimit(RLIMIT_NOFILE, &limit) == 0;
}

/// A forked process that exits the moment `body` returns. `body` must not use Catch2.
class ForkedChild {
 public:
  explicit ForkedChild(const std::function<bool()>& body) : pid_{::fork()} {
    if (pid_ != 0) return;
    ::alarm(120);
    try {
      ::_exit(body() ? 0 : 1);
    } catch (...) {
      ::_exit(2);
    }
  }
  ForkedChild(ForkedChild&& other) noexcept : pid_{std::exchange(other.pid_, -1)} {}
  ~ForkedChild() { kill(); }

  /// Waits, and tells whether `body` returned true.
  bool succeeded() {
    int status = -1;
    return pid_ > 0 && ::waitpid(std::exchange(pid_, -1), &status, 0) > 0 && status == 0;
  }

  void stop() const {
    if (pid_ > 0 && ::kill(pid_, SIGSTOP) == 0) ::waitpid(pid_, nullptr, WUNTRACED);
  }

  void kill() {
    if (pid_ > 0 && ::kill(pid_, SIGKILL) == 0) succeeded();
  }

 private:
  pid_t pid_;
};

}  // namespace ccl::testing
