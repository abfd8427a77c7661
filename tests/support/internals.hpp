#pragma once

#include <ccl/communicator.hpp>
#include <ccl/detail/comm/init.hpp>

// What tests need of a communicator beyond its interface.
namespace ccl::testing {

template <Transport T>
detail::Core& core_of(Communicator<T>& comm) {
  return *detail::CommunicatorAccess::any(comm).core();
}

/// Joins with `plan` in place of the one that the topology gives, unless it is empty.
template <Transport T, Bootstrap B>
Communicator<T> join_with_plan(B& bootstrap, const Config& config, const detail::Plan& plan) {
  using namespace detail;
  Communicator<T> comm;
  CommunicatorAccess::any(comm) = adopt(
      Init::run(AnyBootstrap::of(bootstrap), {.plan = plan}, config, transport_factory<T>()), {});
  return comm;
}

}  // namespace ccl::testing
