#include <ccl/detail/settings/settings.hpp>
#include <string>

#include "fuzz.hpp"

using namespace ccl::detail;
using namespace ccl::testing;

static void check(FuzzInput input) {
  for (const FileOwner owner : {FileOwner::ccl, FileOwner::nccl}) {
    const auto file = parse_settings_file(input.words(), "file", owner);
    if (!file) {
      insist(std::string_view{file.error().what()}.find("file") != std::string_view::npos);
      continue;
    }
    const auto settings = merge_settings({}, {}, {.files = {*file}});
    if (!settings) return insist(settings.error().code() == ccl::Errc::invalid_argument);
    // What was read is valid when it is given in a Config.
    insist(static_cast<bool>(merge_settings(settings->config, {}, {})));
  }
}

CCL_FUZZ_WITH(check)
