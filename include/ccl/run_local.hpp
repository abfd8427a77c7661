#pragma once

#include <concepts>
#include <vector>

#include "communicator.hpp"

namespace ccl::inline v1 {

/// Runs `fn(comm)` on `size` threads, which are the ranks of one communicator. Joins the threads,
/// and rethrows the exception that caused any others. With a CUDA stack, rank r gets device r
/// modulo the number of devices.
template <Transport T = HostStack, std::invocable<Communicator<T>&> Body>
void run_local(int size, Body&& fn, const Config& config = {},
               std::source_location where = std::source_location::current()) {
  std::vector<Communicator<T>> ranks(static_cast<std::size_t>(detail::max(size, 0)));
  detail::AnyCommunicator::run_local(
      size, config, detail::transport_factory<T>(), detail::CommunicatorAccess::list(ranks),
      [&](int rank) { fn(ranks[static_cast<std::size_t>(rank)]); }, where);
}

}  // namespace ccl::inline v1
