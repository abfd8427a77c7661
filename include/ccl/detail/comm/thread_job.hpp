#pragma once

#include "../../bootstrap/in_process.hpp"
#include "../os/parallel.hpp"
#include "init.hpp"

// Jobs whose ranks are threads that ccl starts: `create_all` and `run_local`.
namespace ccl::inline v1::detail {

/// Starts a thread for each rank r, makes `devices[r]` current there, joins, and calls `then`.
inline MaybeError join_as_threads(const std::vector<int>& devices, const Config& config,
                                  TransportFactory transport,
                                  const Function<void(int, Result<CoreSlot>)>& then) {
  if (devices.empty()) return invalid_argument("a communicator needs at least one rank");
  const std::vector<InProcessBootstrap> bootstraps = InProcessBootstrap::create(count_of(devices));
  return run_in_parallel(count_of(devices), [&](int rank) {
    const InProcessBootstrap& bootstrap = item(bootstraps, rank);
    const DeviceBackend* const backend = transport.device_backend;
    if (const MaybeError error = backend ? backend->select(item(devices, rank)) : MaybeError{}) {
      bootstrap.withdraw(*error, config);
      return then(rank, *error);
    }
    then(rank, Init::run(AnyBootstrap::of(bootstrap), {}, config, transport));
  });
}

/// Keeps the exception that caused the others. All peers are threads here, so a lost peer is only
/// ever a consequence.
class FirstCause {
 public:
  /// Runs `body`, and returns whether it threw.
  bool watch(const Function<void()>& body) {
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

}  // namespace ccl::inline v1::detail
