#pragma once

#include <sys/auxv.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <span>

#include "../util/siphash.hpp"

namespace ccl::inline v1::detail {

/// A number that differs between processes, forked or on other hosts, and is the same in every
/// library of one process: a hash of its id under the random bytes that the kernel gave it.
inline std::uint64_t process_mark(pid_t thread = 0) {
  Key key{};
  if (const unsigned long bytes = ::getauxval(AT_RANDOM)) {
    std::memcpy(key.data(), reinterpret_cast<const void*>(bytes), sizeof key);
  }
  const std::array ids{::getpid(), thread};
  return siphash(key, std::as_bytes(std::span{ids}));
}

/// The same for the calling thread.
inline std::uint64_t thread_mark() { return process_mark(::gettid()); }

}  // namespace ccl::inline v1::detail
