#pragma once

#include <cstdlib>
#include <list>
#include <string>
#include <vector>

#include "process.hpp"

namespace ccl::testing {

/// Runs this program again as each rank of a job, on the hidden test case that has `tag`. That
/// spares compiling the library into a second program. `wrapper` is a command to run it under.
inline std::list<Process> start_ranks(const std::string& tag, int ranks, Environment extra = {},
                                      std::vector<std::string> wrapper = {}) {
  extra["CCL_SIZE"] = std::to_string(ranks);
  extra["CCL_SECRET"] = std::to_string(::getpid()) + tag;
  extra.emplace("CCL_TIMEOUT", "30");
  for (const std::string& word :
       sibling_command(std::filesystem::read_symlink("/proc/self/exe").filename()))
    wrapper.push_back(word);
  wrapper.push_back(tag);
  std::list<Process> processes;
  for (int rank = 0; rank < ranks; ++rank) {
    extra["CCL_RANK"] = std::to_string(rank);
    processes.emplace_back(wrapper.front(), std::vector(wrapper.begin() + 1, wrapper.end()), extra);
  }
  return processes;
}

}  // namespace ccl::testing
