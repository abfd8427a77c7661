#pragma once

#include <memory>
#include <string>

#include "../detail/transport/p2p/peer_memory.hpp"
#include "host_stack.hpp"

namespace ccl::inline v1 {

namespace detail {

/// Why the peer's device memory cannot be mapped, as far as is known without trying; else empty.
inline std::string device_obstacle(const TransportContext& context, int peer) {
  if (context.config().p2p_disable.value_or(false)) return "CCL_P2P_DISABLE is set";
  if (context.peer(peer).host != context.self().host) return "another host";
  if (context.peer(peer).network != context.self().network) return "another network namespace";
  return {};
}

}  // namespace detail

/// Joins the GPUs of one host, for ranks that are threads or processes. Their kernels write
/// straight into each other's memory. Host buffers go between the same ranks as with InProcess and
/// Shm. Include <ccl/cuda.cuh> to make a communicator of it.
class CudaP2p {
 public:
  static std::string name() { return "CudaP2p"; }

  static bool reaches_all(const TransportContext& context) {
    return !context.config().p2p_disable.value_or(false) && InProcess::reaches_all(context);
  }

  Result<Bytes> open(TransportContext& context) {
    int device = 0;
    if (MaybeError error = detail::cuda_failure(cudaGetDevice(&device), "find the current GPU"))
      return *error;
    const Result<std::string> bus_id = detail::bus_id_of(device);
    if (!bus_id) return bus_id.error();
    detail::ContextAccess::set_gpu(context, *bus_id);
    if (!context.all_in_process()) {
      if (MaybeError error = context.listen(SocketKind::local)) return *error;
    }
    return host_.open(context);
  }

  Reach reach(TransportContext& context, int peer, ByteView address) {
    const std::string obstacle = detail::device_obstacle(context, peer);
    if (!obstacle.empty()) return Reach::no(obstacle);
    Reach verdict = host_.reach(context, peer, address);
    if (verdict.reached) verdict.transport = name() + ", host buffers by " + verdict.transport;
    return verdict;
  }

  Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                        ByteView address) {
    return host_.connect(context, spec, address);
  }

 private:
  Stack<InProcess, Shm> host_;
};

template <>
struct detail::DeviceTransportOf<CudaP2p> : std::type_identity<CudaP2p> {};

using CudaStack = Stack<CudaP2p, HostStack>;

}  // namespace ccl::inline v1
