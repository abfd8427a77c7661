#include "errors.hpp"

#include <algorithm>
#include <array>
#include <ccl/error.hpp>
#include <cstdio>
#include <functional>
#include <mutex>
#include <new>
#include <string_view>

namespace compat {
namespace {

/// The buffer has a fixed size, so that running out of memory can be reported too.
using Message = std::array<char, 4096>;

std::mutex last_error_mutex;
Message last_error{};

/// A watchdog polls the same failure again and again, and it should be printed once.
bool is_new_message(std::string_view message) {
  static std::array<std::size_t, 256> recent{};
  static std::size_t count = 0;
  const std::size_t hash = std::hash<std::string_view>{}(message);
  if (std::ranges::find(recent, hash) != recent.end()) return false;
  recent[count++ % recent.size()] = hash;
  return true;
}

ncclResult_t remember(ncclResult_t code, const char* function, const char* cause) {
  const std::lock_guard lock{last_error_mutex};
  std::snprintf(last_error.data(), last_error.size(), "ccl: %s: %s", function, cause);
  // Many programs print only ncclGetErrorString, or nothing.
  if (is_new_message(last_error.data())) std::fprintf(stderr, "%s\n", last_error.data());
  return code;
}

ncclResult_t code_of(ccl::Errc code) {
  switch (code) {
    case ccl::Errc::invalid_argument:
      return ncclInvalidArgument;
    case ccl::Errc::mismatch:
      return ncclInvalidUsage;
    case ccl::Errc::system:
      return ncclSystemError;
    default:
      return ncclRemoteError;
  }
}

}  // namespace

ncclResult_t record_exception(const char* function) noexcept {
  try {
    throw;
  } catch (const Failure& failure) {
    return remember(failure.code(), function, failure.what());
  } catch (const ccl::Error& error) {
    return remember(code_of(error.code()), function, error.what());
  } catch (const std::exception& error) {
    return remember(ncclSystemError, function, error.what());
  } catch (...) {
    return remember(ncclInternalError, function, "an unknown exception");
  }
}

}  // namespace compat

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  thread_local compat::Message copy;
  const std::lock_guard lock{compat::last_error_mutex};
  copy = compat::last_error;
  return copy.data();
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr std::array<const char*, ncclNumResults> meanings{
      "no error",
      "a CUDA call failed (ncclGetLastError has the cause)",
      "a system call failed (ncclGetLastError has the cause)",
      "internal error (ncclGetLastError has the cause)",
      "invalid argument (ncclGetLastError has the cause)",
      "invalid usage (ncclGetLastError has the cause)",
      "a rank was lost, was late or aborted (ncclGetLastError names it)",
      "in progress",
      "timeout"};
  const auto index = static_cast<std::size_t>(result);
  return index < meanings.size() ? meanings[index] : "unknown result code";
}
