#pragma once

#include "../detail/comm/core.hpp"
#include "../detail/device/executor.hpp"
#include "../detail/topo/nvml.hpp"

// The runtime for device memory. A host compiler can build it, given CUDA's headers.
namespace ccl::inline v1 {

CCL_IMPL bool CudaP2p::reaches_all(const TransportContext& context) {
  return !detail::is_p2p_off(context.config()) && InProcess::reaches_all(context);
}

CCL_IMPL Result<Bytes> CudaP2p::open(TransportContext& context) {
  int device = 0;
  if (MaybeError error = detail::cuda_failure(cudaGetDevice(&device), "find the current GPU"))
    return *error;
  const Result<std::string> bus_id = detail::bus_id_of(device);
  if (!bus_id) return bus_id.error();
  const Result<detail::CudaDriver> driver = detail::CudaDriver::load();
  if (!driver) return driver.error();
  const Result<GpuUuid> uuid = driver->uuid_of(device);
  if (!uuid) return uuid.error();
  context.membership().self.pci_bus_id = *bus_id;
  context.membership().self.gpu_uuid = *uuid;
  // If this fails, so does the first CUDA call that needs it.
  context.membership().bind_thread = [device] { (void)detail::select_device(device); };
  if (!context.all_in_process()) {
    if (MaybeError error = context.listen(SocketKind::local)) return *error;
  }
  return host_.open(context);
}

CCL_IMPL Reach CudaP2p::reach(TransportContext& context, int peer, ByteView address) {
  const std::string obstacle = detail::device_obstacle(context, peer);
  if (!obstacle.empty()) return Reach::no(obstacle);
  Reach verdict = host_.reach(context, peer, address);
  if (verdict.reached)
    verdict.transport = detail::text("{}, host buffers by {}", name(), verdict.transport);
  return verdict;
}

CCL_IMPL const detail::DeviceBackend* CudaP2p::device_backend() {
  static constexpr detail::DeviceBackend backend{
      .count = &detail::count_devices,
      .select = &detail::select_device,
      .on_device =
          [](int device, const detail::Function<MaybeError()>& body) {
            const detail::DeviceScope scope{device};
            return body();
          },
      .read_gpus = &detail::NvmlReader::read_installed,
      .start = &detail::start_cuda_executor};
  return &backend;
}

}  // namespace ccl::inline v1
