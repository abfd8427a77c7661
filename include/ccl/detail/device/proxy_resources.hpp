#pragma once

#include "../cuda/pinned.hpp"
#include "../cuda/shareable_memory.hpp"
#include "interface.hpp"
#include "peer_map.hpp"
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
                                    const PeerMap& peers, ProxyLayout& layout) {
    place_payloads(start, driver, device, peers, layout);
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

  /// The payloads that lie on one GPU.
  struct DeviceBlock {
    std::vector<int> groups{};
    std::vector<std::string> nics{};
    std::shared_ptr<ShareableMemory> memory{};
    /// It is destroyed before the memory.
    std::shared_ptr<void> registration{};
  };

  /// Keeps each link's payloads on a GPU near its NIC if it can. The others stay staged.
  void place_payloads(const DeviceStart& start, const CudaDriver& driver, int device,
                      const PeerMap& peers, ProxyLayout& layout) {
    const int rank = start.context.rank();
    std::string obstacle;
    blocks_.resize(static_cast<std::size_t>(start.context.size()));
    for (int index = 0; index < count_of(layout.groups()); ++index) {
      const ProxyLayout::Group& group = item(layout.groups(), index);
      GpuDirectRoute route{.unusable_reason = "the transport does not take device memory"};
      if (start.network.reach(group.peer).takes_device_memory)
        route = GpuDirectRoute::of(start.routing, start.context.config(), rank, group.peer,
                                   group.link_id);
      if (route.holder >= 0 && !peers.is_mapped(route.holder))
        route = {.unusable_reason = text("there is no peer access to the GPU near {}", route.nic)};
      if (route.holder < 0) {
        obstacle = route.unusable_reason;
        continue;
      }
      DeviceBlock& block = item(blocks_, route.holder);
      block.groups.push_back(index);
      if (index_of(block.nics, route.nic) < 0) block.nics.push_back(route.nic);
    }
    std::string holders;
    bool is_direct = false;
    for (int holder = 0; holder < count_of(blocks_); ++holder) {
      if (item(blocks_, holder).groups.empty()) continue;
      const MaybeError error = try_gpu_direct(start, driver, device, holder, layout);
      if (error) obstacle = error->what();
      if (!error && holder != rank) holders += text(" {}", holder);
      is_direct = is_direct || !error;
    }
    if (is_direct) payloads = "by GPUDirect RDMA";
    if (!holders.empty()) payloads += text(", some through the GPUs of ranks{} (PXN)", holders);
    if (!obstacle.empty()) {
      payloads += text("{}staged in pinned memory (no GPUDirect RDMA: {})",
                       is_direct ? ", and some " : "", obstacle);
    }
  }

  /// This rank owns the block even on another rank's GPU, and that rank has no part in its use.
  MaybeError try_gpu_direct(const DeviceStart& start, const CudaDriver& driver, int own_device,
                            int holder, ProxyLayout& layout) {
    DeviceBlock& block = item(blocks_, holder);
    const Result<int> device = driver.device_with(start.context.peer(holder).gpu_uuid);
    if (!device) return device.error();
    std::size_t bytes = 0;
    for (const int index : block.groups)
      bytes += layout.payload_bytes(item(layout.groups(), index));
    const auto made = allocate_for_pci(driver, *device, bytes);
    if (!made) return made.error();
    const ShareableMemory& payload_memory = **made;
    if (MaybeError error = payload_memory.grant_access(own_device)) return error;
    const bool has_dma_buf = driver.supports(*device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED);
    const Descriptor file = has_dma_buf ? payload_memory.export_dma_buf() : Descriptor{};
    const auto registration = start.network.register_memory(
        {{payload_memory.data(), payload_memory.size()}, block.nics, true, true, file.get()});
    if (!registration) return registration.error();
    block.memory = *made;
    block.registration = *registration;
    layout.keep_on_device(block.groups, block.memory->data());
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
  std::vector<DeviceBlock> blocks_;  ///< By the rank that has the GPU.
  std::shared_ptr<ShareableMemory> incoming_;
  std::shared_ptr<void> staged_registration_;
  std::unique_ptr<GdrcopyMapping> mapping_;
};

}  // namespace ccl::inline v1::detail
