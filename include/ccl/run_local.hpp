#pragma once

#include <concepts>

#include "communicator.hpp"

namespace ccl::inline v1 {

/// Runs `fn(comm)` on `size` threads, which are the ranks of one communicator. Joins the threads,
/// and rethrows the exception that caused any others. With a CUDA stack, rank r gets device r
/// modulo the number of devices.
template <Transport T = HostStack, std::invocable<Communicator<T>&> Body>
void run_local(int size, Body&& fn, const Config& config = {},
               std::source_location where = std::source_location::current()) {
  const auto run_rank = [&fn](detail::AnyCommunicator& rank) {
    Communicator<T> comm;
    const auto swap = [&] { rank.handle.swap(detail::CommunicatorAccess::any(comm).handle); };
    swap();
    // If `fn` throws, the runtime must abort what `comm` holds by then, before that is destroyed.
    const detail::ScopeExit give_back{swap};
    fn(comm);
  };
  detail::AnyCommunicator::run_local(size, config, detail::transport_factory<T>(), run_rank, where);
}

}  // namespace ccl::inline v1
