#pragma once

#include <algorithm>
#include <initializer_list>
#include <stdexcept>

#include "process.hpp"

namespace ccl::testing {

/// Returns the path of ccl-status, or nothing if it has not been built.
inline std::string status_tool() {
  for (const char* folder : {"../tools/", "../../tools/"}) {
    std::string path = sibling_program(folder + std::string{"ccl-status"});
    if (std::filesystem::exists(path)) return path;
  }
  return {};
}

/// Asks about this process until the JSON has all these words, and throws if it never does.
inline void expect_status(std::initializer_list<std::string_view> words) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds{8};
  while (true) {
    Process tool{status_tool(), {"--json", std::to_string(::getpid())}};
    (void)tool.wait();
    if (std::ranges::all_of(words, [&](std::string_view one) { return tool.printed(one); })) return;
    if (std::chrono::steady_clock::now() > deadline)
      throw std::runtime_error{"expected another status than " + tool.output()};
  }
}

}  // namespace ccl::testing
