#pragma once

#include <cstdio>
#include <span>
#include <stdexcept>
#include <string>

namespace bench {

/// A mistake on the command line.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The whole of `argv`, including the program's name.
using Arguments = std::span<char* const>;

/// Runs a program's body. It prints an exception's message, and then returns status 2 for a
/// `UsageError` and 1 for any other.
inline int run_main(int argc, char** argv, int (*body)(Arguments)) {
  try {
    return body({argv, static_cast<std::size_t>(argc)});
  } catch (const std::exception& error) {
    const std::string path = argv[0];
    (void)std::fprintf(stderr, "%s: %s\n", path.substr(path.rfind('/') + 1).c_str(), error.what());
    return dynamic_cast<const UsageError*>(&error) != nullptr ? 2 : 1;
  }
}

}  // namespace bench
