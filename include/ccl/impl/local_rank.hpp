#pragma once

#include "../detail/bootstrap/launcher.hpp"
#include "../detail/settings/settings.hpp"
#include "../detail/util/raise.hpp"
#include "../local_rank.hpp"

CCL_IMPL int ccl::v1::local_rank(const Config& config) {
  const Result<Config> resolved = detail::resolve_settings(config);
  const Result<detail::Launch> launch =
      resolved ? detail::find_launch(config, *resolved, detail::read_environment())
               : resolved.error();
  if (launch) return launch->local_rank;
  detail::raise(launch.error());
  return 0;
}
