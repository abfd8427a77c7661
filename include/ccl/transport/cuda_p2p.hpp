#pragma once

#include <memory>
#include <string>

#include "../detail/util/p2p_setting.hpp"
#include "host_stack.hpp"

namespace ccl::inline v1 {

namespace detail {

/// Returns why the peer's device memory cannot be mapped, as far as is known without trying, or an
/// empty string.
inline std::string device_obstacle(const TransportContext& context, int peer) {
  if (context.config().p2p_disable.value_or(false)) return "CCL_P2P_DISABLE is set";
  if (is_p2p_off(context.config())) return "CCL_P2P_LEVEL is LOC";
  if (context.peer(peer).host != context.self().host) return "another host";
  if (context.peer(peer).network != context.self().network) return "another network namespace";
  return {};
}

}  // namespace detail

/// A `Transport` between the GPUs of one host, for ranks that are threads or processes. Their
/// kernels write straight into each other's memory. Host buffers go between the same ranks as with
/// `InProcess` and `Shm`. Include <ccl/cuda.cuh> to make a communicator with it.
class CudaP2p {
 public:
  static std::string name() { return "CudaP2p"; }
  static bool reaches_all(const TransportContext& context);
  Result<Bytes> open(TransportContext& context);
  Reach reach(TransportContext& context, int peer, ByteView address);
  Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                        ByteView address) {
    return host_.connect(context, spec, address);
  }

  /// Not part of the interface. It brings the device runtime to every stack that has this member.
  static const detail::DeviceBackend* device_backend();

 private:
  Stack<InProcess, Shm> host_;
};

/// The stack for host and device memory, with TCP between hosts.
using CudaStack = Stack<CudaP2p, HostStack>;

}  // namespace ccl::inline v1
