#pragma once

#include <concepts>
#include <source_location>
#include <utility>

#include "detail/util/function.hpp"
#include "detail/util/linkage.hpp"
#include "request.hpp"

namespace ccl::inline v1 {
namespace detail {

void run_group(const Function<void()>& body);
Request start_group(const Function<void()>& body, const std::source_location& where);

}  // namespace detail

/// Starts together all the operations that `fn` issues on this thread, on any number of
/// communicators. Returns when the host operations are done and the device operations are enqueued.
/// If `fn` throws, none is started. Groups nest, and the outermost one starts the calls.
template <std::invocable Body>
void group(Body&& fn) {
  detail::run_group([&fn] { std::forward<Body>(fn)(); });
}

/// Like `group(fn)`, but returns one `Request` for all the host operations without waiting for
/// them. Inside another group it is an `invalid_argument`.
template <std::invocable Body>
[[nodiscard]] Request group(Body&& fn, Async /*how*/,
                            std::source_location where = std::source_location::current()) {
  return detail::start_group([&fn] { std::forward<Body>(fn)(); }, where);
}

}  // namespace ccl::inline v1

#if defined(CCL_INCLUDE_IMPL)
#include "impl/group.hpp"
#endif
