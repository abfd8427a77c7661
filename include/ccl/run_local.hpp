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
  /// Returns whether it threw.
  template <class Body>
  bool watch(const Body& body) {
#if defined(__cpp_exceptions)
    try {
      body();
      return false;
    } catch (const Error& error) {
      keep(error.code() == Errc::peer_lost ? consequence_ : cause_);
    } catch (...) {
      keep(cause_);
    }
    return true;
#else
    body();
    return false;
#endif
  }

  [[nodiscard]] bool any() const { return cause_ || consequence_; }

  void rethrow() const {
    if (any()) std::rethrow_exception(cause_ ? cause_ : consequence_);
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
void run_local(int size, Body&& fn, const Config& config = {},
               std::source_location where = std::source_location::current()) {
  if (size < 1) {
    return detail::raise(detail::located(
        detail::invalid_argument("the size is {}; it must be at least 1", size), where));
  }
  const Result<int> count = detail::DevicesOf<T>::count();
  if (!count) return detail::raise(count.error());
  std::vector<int> devices(static_cast<std::size_t>(size));
  for (int rank = 0; rank < size; ++rank) devices[static_cast<std::size_t>(rank)] = rank % *count;

  detail::FirstCause failures;
  // Kept to the end: an exception from here tells the program of every rank's failure.
  std::vector<std::shared_ptr<detail::UnseenFailure>> unseen(devices.size());
  const MaybeError error =
      detail::join_as_threads<T>(devices, config, [&](int rank, Result<detail::CoreSlot> core) {
        if (core) detail::item(unseen, rank) = (*core)->unseen;
        Communicator<T> comm;
        const bool threw = failures.watch([&] {
          comm = detail::CommunicatorAccess::adopt<T>(std::move(core), where);
          if (comm) fn(comm);
        });
        if (threw && comm) detail::CommunicatorAccess::core(comm).unwind();
      });
  if (error) return detail::raise(*error);
  for (const auto& each : unseen) {
    if (each && failures.any()) each->dismiss();
  }
  failures.rethrow();
}

}  // namespace ccl::inline v1
