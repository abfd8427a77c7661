#pragma once

#include "../cuda/pinned.hpp"
#include "../cuda/shareable_memory.hpp"
#include "interface.hpp"
#include "proxy/gdrcopy.hpp"
#include "proxy/gpu_direct.hpp"
#include "proxy/layout.hpp"

namespace ccl::inline v1::detail {

/// Owns the memory of a proxy's queues. It is pinned host memory, except for the parts that
/// GPUDirect RDMA and GDRCopy can keep on the device.
class ProxyResources {
 public:
  ProxyMemory memory{};
  /// These say where the payloads and the flags are, and why, for `describe()`.
  std::string payloads{};
  std::string flags{};

  /// Also tells `layout` which payloads are on the device.
  [[gnu::cold]] MaybeError allocate(const DeviceStart& start, const CudaDriver& driver, int device,
                                    ProxyLayout& layout) {
    const MaybeError no_rdma = try_gpu_direct(start, driver, device, layout);
    if (no_rdma) layout.keep_on_device({});
    payloads = no_rdma ? text("staged in pinned memory (no GPUDirect RDMA: {})", no_rdma->what())
                       : "by GPUDirect RDMA";
    const MaybeError no_mapping = try_gdrcopy(driver, device, layout.flag_bytes());
    flags = no_mapping ? text("in pinned memory (no GDRCopy: {})", no_mapping->what())
                       : "on the device, by GDRCopy";

    const std::size_t flag_bytes = layout.flag_bytes() * (no_mapping ? 2 : 1);
    Result<PinnedPool::Buffer> pinned =
        PinnedPool::acquire(driver, flag_bytes + layout.staged_bytes());
    if (!pinned) return pinned.error();
    pinned_ = std::move(*pinned);
    memory.staged = pinned_.get();
    memory.outgoing = memory.staged + layout.staged_bytes();
    if (no_mapping)
      memory.incoming.proxy = memory.incoming.kernel = memory.outgoing + layout.flag_bytes();
    // Registration is optional: without it, a link copies the payloads once more.
    if (layout.staged_bytes() == 0) return {};
    if (const auto registration =
            start.network.register_memory({{memory.staged, layout.staged_bytes()}, {}, true}))
      staged_registration_ = *registration;
    return {};
  }

 private:
  static Result<std::shared_ptr<ShareableMemory>> allocate_for_pci(const CudaDriver& driver,
                                                                   int device, std::size_t bytes) {
    if (!driver.supports(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)) {
      return Error{Errc::system, "the GPU or its driver does not offer it"};
    }
    return ShareableMemory::create(driver, device, bytes, true);
  }

  MaybeError try_gpu_direct(const DeviceStart& start, const CudaDriver& driver, int device,
                            ProxyLayout& layout) {
    std::vector<int> peers;
    for (const ProxyLayout::Group& group : layout.groups()) {
      if (start.network.reach(group.peer).takes_device_memory) peers.push_back(group.peer);
    }
    if (peers.empty()) return Error{Errc::system, "the transport does not take device memory"};
    const GpuDirectRoute route = GpuDirectRoute::of(start.routing, start.context.rank());
    if (!route.unusable_reason.empty()) return Error{Errc::system, route.unusable_reason};
    layout.keep_on_device(peers);
    const auto block = allocate_for_pci(driver, device, layout.gdr_bytes());
    if (!block) return block.error();
    const bool has_dma_buf = driver.supports(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED);
    const Descriptor file = has_dma_buf ? (*block)->export_dma_buf() : Descriptor{};
    const auto registration = start.network.register_memory(
        {{(*block)->data(), (*block)->size()}, route.nics, true, true, file.get()});
    if (!registration) return registration.error();
    gdr_ = *block;
    direct_registration_ = *registration;
    memory.gdr = gdr_->data();
    return {};
  }

  MaybeError try_gdrcopy(const CudaDriver& driver, int device, std::size_t bytes) {
    const Result<GdrcopyApi> api = GdrcopyApi::load();
    if (!api) return api.error();
    const auto block = allocate_for_pci(driver, device, bytes);
    if (!block) return block.error();
    if (MaybeError error = zero_now((*block)->data(), bytes)) return error;
    auto mapping = GdrcopyMapping::create(*api, (*block)->data(), (*block)->size(), copy_now);
    if (!mapping) return mapping.error();
    incoming_ = *block;
    mapping_ = std::move(*mapping);
    memory.incoming = {mapping_->data(), incoming_->data()};
    return {};
  }

  // Registrations and mappings are destroyed before the memory that they refer to.
  PinnedPool::Buffer pinned_;
  std::shared_ptr<ShareableMemory> gdr_;
  std::shared_ptr<ShareableMemory> incoming_;
  std::shared_ptr<void> staged_registration_;
  std::shared_ptr<void> direct_registration_;
  std::unique_ptr<GdrcopyMapping> mapping_;
};

}  // namespace ccl::inline v1::detail
