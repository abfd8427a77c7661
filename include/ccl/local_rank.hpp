#pragma once

#include "config.hpp"
#include "detail/bootstrap/launcher.hpp"
#include "detail/settings/environment.hpp"
#include "detail/settings/settings.hpp"
#include "detail/util/raise.hpp"
#include "result.hpp"

namespace ccl::inline v1 {

/// This process's number among its job's ranks on this host, usually the GPU to use. It is 0
/// without a launcher. docs/launching.md says where it comes from.
inline int local_rank(const Config& given = {}) {
  const Result<Config> config = detail::resolve_settings(given);
  const Result<detail::Placement> placement =
      config ? detail::find_placement(given, *config, detail::read_environment()) : config.error();
  if (placement) return placement->launch.local_rank;
  detail::raise(placement.error());
  return 0;
}

}  // namespace ccl::inline v1
