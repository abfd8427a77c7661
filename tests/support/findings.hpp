#pragma once

#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include <ccl/ccl.hpp>

#include "catch.hpp"

namespace ccl::testing {

/// Collects the ranks' checks for the main thread, since Catch2's macros are not thread-safe.
class Findings {
 public:
  /// Any thread.
  void operator()(bool holds, std::string_view detail = {}, int line = __builtin_LINE()) {
    const std::lock_guard lock{mutex_};
    ++checks_;
    if (!holds) failures_ += "line " + std::to_string(line) + " " + std::string{detail} + "\n";
  }

  /// On the main thread, after the others have ended.
  void report() const {
    CHECK(checks_ > 0);
    INFO(failures_);
    CHECK(failures_.empty());
  }

 private:
  std::mutex mutex_;
  int checks_ = 0;
  std::string failures_;
};

/// Runs `body` on every rank, and asserts what it found. A hang ends as a timeout.
template <Transport T = HostStack>
void check_on_ranks(
    int size, const std::type_identity_t<std::function<void(Communicator<T>&, Findings&)>>& body,
    Config config = {}) {
  if (!config.timeout) config.timeout = std::chrono::seconds{120};
  Findings findings;
  run_local<T>(size, [&](Communicator<T>& comm) { body(comm, findings); }, config);
  findings.report();
}

/// Whether `call` throws an error with that code, whose message has all the `words`.
inline bool throws(const std::function<void()>& call, Errc code,
                   std::initializer_list<const char*> words) {
  try {
    call();
  } catch (const Error& error) {
    const auto has = [&](const char* part) { return std::strstr(error.what(), part) != nullptr; };
    return error.code() == code && std::ranges::all_of(words, has);
  }
  return false;
}

/// The code of the error that `call` throws, if any.
inline std::optional<Errc> code_thrown_by(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.code();
  }
  return std::nullopt;
}

}  // namespace ccl::testing
