#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace bench {

/// A mistake on the command line.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Flag {
  std::string_view short_name;
  std::string_view long_name;
  /// What the help calls its value; empty for a flag that takes none.
  std::string_view value_name;
  std::string_view help;
  std::function<void(std::string_view)> set;
};

using Arguments = std::span<char* const>;

/// Takes `-x V`, `-xV`, `--name V` and `--name=V`. Returns the arguments that are no flags.
std::vector<std::string_view> parse_flags(Arguments arguments, std::span<const Flag> flags);

std::string describe_flags(std::span<const Flag> flags);

/// A number with an optional K, M or G, which are powers of 1024.
std::size_t parse_size(std::string_view text);

int parse_int(std::string_view text, int least, int most = 1 << 30);

/// The position of `text` among `choices`.
std::size_t parse_choice(std::string_view text, const std::vector<std::string_view>& choices);

std::vector<std::string_view> split_list(std::string_view text);

/// Runs a program's body. An exception becomes one line and status 2 (usage) or 1 (any other).
int run_main(int argc, char** argv, int (*body)(Arguments));

}  // namespace bench
