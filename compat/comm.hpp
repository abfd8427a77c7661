#pragma once

#include <array>
#include <ccl/cuda.cuh>
#include <ccl/transport/net_plugin.hpp>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <source_location>
#include <utility>

#include "errors.hpp"
#include "options.hpp"

#if defined(CCL_COMPAT_VERBS)
#include <ccl/transport/verbs.hpp>
#endif

namespace ccl::inline v1::detail {
class CudaExecutor;
}  // namespace ccl::inline v1::detail

namespace compat {

#if defined(CCL_COMPAT_VERBS)
using Communicator = ccl::Communicator<
    ccl::Stack<ccl::CudaP2p, ccl::InProcess, ccl::Shm, ccl::NetPlugin, ccl::Verbs, ccl::Tcp>>;
#else
using Communicator =
    ccl::Communicator<ccl::Stack<ccl::CudaP2p, ccl::InProcess, ccl::Shm, ccl::NetPlugin, ccl::Tcp>>;
#endif

/// Gives access to the few things that NCCL's rules need and ccl's public interface lacks.
inline ccl::detail::Core& core_of(Communicator& communicator) {
  return *ccl::detail::CommunicatorAccess::any(communicator).core();
}

ccl::detail::CudaExecutor& executor_of(Communicator& communicator);

/// Every call that is running, or waits for the end of its group, holds one of these.
using Joined = std::shared_ptr<Communicator>;

/// Calls pass this as their location, since a line of this layer would not help the reader of an
/// error.
inline constexpr std::source_location no_location{};

/// What ncclRedOpCreatePreMulSum was given.
struct Multiplier {
  ncclDataType_t type = ncclFloat32;
  /// Null if the value is in `bits`.
  const void* on_device = nullptr;
  std::array<std::byte, 8> bits{};
};

struct Window {
  void* buffer = nullptr;
  ccl::Registration registration;
};

/// What an ncclComm_t stands for. It exists before its ranks have joined, and while any call on it
/// is under way. Any thread may call its functions.
class Comm : public std::enable_shared_from_this<Comm> {
 public:
  Comm(int on_device, Options own) : device{on_device}, options{std::move(own)} {}

  /// Returns a new handle for `comm`.
  static ncclComm_t publish(std::shared_ptr<Comm> comm);
  /// Throws unless the handle is live.
  static std::shared_ptr<Comm> find(ncclComm_t handle);
  /// Like `find`, and makes the handle invalid.
  static std::shared_ptr<Comm> retire(ncclComm_t handle);

  /// Call this once, when joining has ended.
  void finish_join(Communicator communicator);
  void finish_join(std::exception_ptr failure);

  /// While the result lives, the state is ncclInProgress and calls wait.
  [[nodiscard]] std::shared_ptr<void> mark_in_progress();

  /// Throws unless joining has succeeded.
  Joined joined();
  /// Like `joined`, and also throws if the communicator has been revoked or is suspended.
  Joined usable();

  /// Runs a query, which does not count as a running call.
  template <class Query>
  auto ask(const Query& query) {
    std::unique_lock lock{mutex_};
    return query(*await(lock));
  }

  /// Returns false while the communicator is joining or occupied, and throws if it has failed.
  bool is_ready();

  /// Returns whether it was aborted, or could not be made.
  bool has_ended();
  bool is_revoked();
  /// Ends the pending operations, and refuses further ones.
  void revoke();
  /// Ends the pending operations, and leaves the job.
  void abort();
  /// Waits for the pending operations, and leaves the job.
  void destroy();

  const int device;
  const Options options;

  // Like the communicator, these take one thread at a time.
  std::map<int, Multiplier> multipliers;
  std::map<ncclWindow_t, std::shared_ptr<Window>> windows;
  std::multimap<const void*, std::size_t> buffers;
  /// From ncclCommGetUniqueId, until a grow uses it.
  ccl::UniqueId id_for_growing;

 private:
  const Joined& await(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;  ///< Guards the rest.
  std::condition_variable vacated_;
  int occupants_ = 0;
  /// Why there is no communicator, if there never will be one.
  std::exception_ptr failure_;
  bool revoked_ = false;
  /// This is destroyed before the windows, which releases any stream that a failed operation holds.
  Joined communicator_;
};

inline int current_device() {
  int device = 0;
  check_cuda(cudaGetDevice(&device), "find the current device");
  return device;
}

inline void select_device(int device) { check_cuda(cudaSetDevice(device), "select the device"); }

/// Makes a device current while it lives.
class OnDevice {
 public:
  explicit OnDevice(int device) : previous_{current_device()} {
    select_device(device);
    if (previous_ == device) previous_ = -1;
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    if (previous_ >= 0) (void)cudaSetDevice(previous_);
  }

 private:
  int previous_;
};

}  // namespace compat
