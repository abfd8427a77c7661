#pragma once

#include <algorithm>
#include <ccl/config.hpp>
#include <ccl/detail/settings/settings.hpp>
#include <chrono>
#include <cstddef>
#include <cstring>

#include "errors.hpp"

namespace compat {

/// What a communicator is made with.
struct Options {
  bool blocking = true;
  ccl::Config config;
};

/// Where the drop-in's defaults differ from ccl's.
inline ccl::Config default_config() {
  // Frameworks launch their next kernel without asking for errors first.
  ccl::Config config{.hold_on_failure = true};
  const auto settings = ccl::detail::load_settings({});
  // NCCL has no timeout, so its clients bring their own, which may be longer than ccl's. A bad
  // setting is left to joining, which tells the other ranks too.
  if (settings && !settings->config.timeout) config.timeout = std::chrono::milliseconds{0};
  return config;
}

/// As in NCCL, `NCCL_NET` wins over the config's name.
inline void choose_network(const ncclConfig_t& given, ccl::Config& config) {
  if (given.trafficClass != NCCL_CONFIG_UNDEF_INT) config.traffic_class = given.trafficClass;
  if (given.netName == nullptr) return;
  const auto settings = ccl::detail::load_settings({});
  if (settings && !settings->config.net) config.net = given.netName;
}

/// Translates NCCL's config, which may be null.
Options options_of(const ncclConfig_t* given);

/// A program has the structure of the NCCL that it was built against, which may be shorter or
/// longer than this one. The fields that it lacks are those of `unset`.
template <class Sized>
Sized read_sized(const Sized& given, Sized unset, const char* initializer) {
  constexpr std::size_t head = offsetof(Sized, version) + sizeof given.version;
  require(given.size >= head && given.magic == unset.magic, "the structure was not set to {}",
          initializer);
  std::memcpy(&unset, &given, std::min(given.size, sizeof unset));
  return unset;
}

}  // namespace compat
