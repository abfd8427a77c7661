#pragma once

#include <unistd.h>

#include <atomic>
#include <ccl/detail/util/text.hpp>
#include <functional>
#include <string>

// The lines from which a test learns what a rank did.
namespace ccl::testing {

using detail::text;

inline std::atomic<bool> any_failed{false};

/// In one write, so that the lines of threads do not mix.
inline void say(int rank, const std::string& words) {
  const std::string line = text("rank {}: {}\n", rank, words);
  if (::write(STDOUT_FILENO, line.data(), line.size()) < 0) any_failed = true;
}

inline void say_error(int rank, const Error& error) {
  say(rank,
      text("{} by {}: {}", to_string(error.code()), error.culprit().value_or(-1), error.what()));
  say(rank,
      text("in the job, {} by {}.", to_string(error.code()), error.culprit_in_job().value_or(-1)));
}

inline void report_errors(int rank, const std::function<void()>& body) {
  try {
    return body();
  } catch (const Error& error) {
    say_error(rank, error);
  } catch (const std::exception& error) {
    say(rank, text("threw: {}", error.what()));
  }
  any_failed = true;
}

}  // namespace ccl::testing
