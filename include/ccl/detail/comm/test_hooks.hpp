#pragma once

#include "init.hpp"

// What the tests need in order to join with a plan of their own.
namespace ccl::inline v1::detail {

template <Transport T, Bootstrap B>
Result<CoreSlot> join(B& bootstrap, const Config& config, Plan plan) {
  return Init::run(AnyBootstrap::of(bootstrap), {.plan = std::move(plan)}, config,
                   transport_factory<T>());
}

}  // namespace ccl::inline v1::detail
