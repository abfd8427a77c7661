#pragma once

#include <exception>
#include <mutex>
#include <utility>
#include <vector>

#include "communicator.hpp"

namespace ccl::inline v1 {
namespace detail {

/// Keeps the exception that caused the others. A lost peer is only ever a consequence here, since
/// all peers are threads.
class FirstCause {
 public:
  template <class Body>
  void watch(const Body& body) {
#if defined(__cpp_exceptions)
    try {
      body();
    } catch (const Error& error) {
      keep(error.code() == Errc::peer_lost ? consequence_ : cause_);
    } catch (...) {
      keep(cause_);
    }
#else
    body();
#endif
  }

  void rethrow() const {
    if (cause_ || consequence_) std::rethrow_exception(cause_ ? cause_ : consequence_);
  }

 private:
  void keep(std::exception_ptr& first) {
    const std::lock_guard lock{mutex_};
    if (!first) first = std::current_exception();
  }

  std::mutex mutex_;
  std::exception_ptr cause_;
  std::exception_ptr consequence_;
};

}  // namespace detail

/// Runs `fn(comm)` on `size` threads, joins them and rethrows the first cause of failure. With a
/// CUDA stack, rank r gets device r modulo the number of devices.
template <Transport T = HostStack, std::invocable<Communicator<T>&> Body>
void run_local(int size, Body&& fn, const Config& config = {}) {
  if (size < 1) {
    return detail::raise(detail::invalid_argument("the size is ", size, "; it must be at least 1"));
  }
  const Result<int> count = detail::DevicesOf<T>::count();
  if (!count) return detail::raise(count.error());
  std::vector<int> devices(static_cast<std::size_t>(size));
  for (int rank = 0; rank < size; ++rank) devices[static_cast<std::size_t>(rank)] = rank % *count;

  detail::FirstCause failures;
  const MaybeError error =
      detail::join_as_threads<T>(devices, config, [&](int, Result<detail::CoreSlot> core) {
        Communicator<T> comm;
        failures.watch([&] {
          comm = detail::CommunicatorAccess::adopt<T>(std::move(core));
          if (comm) fn(comm);
        });
      });
  if (error) return detail::raise(*error);
  failures.rethrow();
}

}  // namespace ccl::inline v1
