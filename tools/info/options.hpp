#pragma once

#include <optional>
#include <stdexcept>
#include <string>

namespace info {

/// Bad input, from a flag, a file or a setting.
class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Options {
  /// A topology file to show in place of this machine.
  std::optional<std::string> topo;
  int nodes = 1;
  /// The number of ranks on each node that use host memory, or 0 for one rank on each GPU.
  int host_ranks = 0;
  std::optional<std::string> svg;
  std::optional<std::string> xml;
  bool json = false;
  bool config = false;
  bool check = false;
};

/// Returns nothing if the arguments asked for the help, which it has then printed.
std::optional<Options> parse_options(int argc, char** argv);

}  // namespace info
