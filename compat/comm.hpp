#pragma once

#include <array>
#include <ccl/cuda.cuh>
#include <ccl/transport/net_plugin.hpp>
#include <cstddef>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <source_location>

#include "errors.hpp"

#if defined(CCL_COMPAT_VERBS)
#include <ccl/transport/verbs.hpp>
#endif

namespace compat {

#if defined(CCL_COMPAT_VERBS)
using Communicator = ccl::Communicator<
    ccl::Stack<ccl::CudaP2p, ccl::InProcess, ccl::Shm, ccl::NetPlugin, ccl::Verbs, ccl::Tcp>>;
#else
using Communicator =
    ccl::Communicator<ccl::Stack<ccl::CudaP2p, ccl::InProcess, ccl::Shm, ccl::NetPlugin, ccl::Tcp>>;
#endif

/// A line of this layer would tell the reader of an error nothing.
inline constexpr std::source_location nowhere{};

/// What ncclRedOpCreatePreMulSum was given.
struct Multiplier {
  ncclDataType_t type = ncclFloat32;
  /// Null if the value is in `bits`.
  const void* on_device = nullptr;
  std::array<std::byte, 8> bits{};
};

/// What an ncclComm_t stands for. It exists before its ranks have joined, and while any call on it
/// is under way.
class Comm {
 public:
  explicit Comm(int on_device) : device{on_device} {}
  Comm(const Comm&) = delete;
  Comm& operator=(const Comm&) = delete;
  ~Comm();

  /// Gives it a handle.
  static ncclComm_t publish(std::shared_ptr<Comm> comm);
  /// Throws unless the handle is live.
  static std::shared_ptr<Comm> find(ncclComm_t handle);
  /// The same, and the handle is then dead.
  static std::shared_ptr<Comm> retire(ncclComm_t handle);

  /// Once, when joining has ended.
  void settle(Communicator communicator);
  void settle(std::exception_ptr failure);

  /// Throws unless joining has succeeded.
  Communicator& joined();

  /// False while it is joining. Throws whatever has failed. Any thread.
  bool is_ready();

  /// Any thread, at any stage.
  void abort();

  const int device;

 private:
  std::mutex mutex_;  ///< Guards the next three.
  std::optional<Communicator> communicator_;
  std::exception_ptr join_failure_;
  bool aborted_ = false;

 public:
  // Like the communicator, these take one thread at a time.
  std::map<int, Multiplier> multipliers;
  std::map<const void*, std::shared_ptr<ccl::Registration>> windows;
  std::multimap<const void*, std::size_t> buffers;
};

/// Makes a device current, and then the one that was.
class OnDevice {
 public:
  explicit OnDevice(int device) {
    check_cuda(cudaGetDevice(&previous_), "find the current device");
    check_cuda(cudaSetDevice(device), "select the device");
    if (previous_ == device) previous_ = -1;
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    if (previous_ >= 0) (void)cudaSetDevice(previous_);
  }

 private:
  int previous_ = -1;
};

}  // namespace compat
