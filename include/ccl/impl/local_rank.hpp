#pragma once

#include "../detail/bootstrap/launcher.hpp"
#include "../detail/settings/settings.hpp"
#include "../detail/util/raise.hpp"
#include "../local_rank.hpp"

CCL_IMPL int ccl::v1::local_rank(const Config& config) {
  const Result<Config> resolved = detail::resolve_settings(config);
  const Result<detail::Placement> placement =
      resolved ? detail::find_placement(config, *resolved, detail::read_environment())
               : resolved.error();
  if (placement) return placement->launch.local_rank;
  detail::raise(placement.error());
  return 0;
}
