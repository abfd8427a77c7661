#pragma once

#include "../cuda/pinned.hpp"
#include "../cuda/shareable_memory.hpp"
#include "../topo/explain.hpp"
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
  struct Request {
    const DeviceStart& start;
    const CudaDriver& driver;
    int device;
    const PeerMap& peers;
    /// Later, a running kernel may be waiting for this rank. So nothing may then be freed, and no
    /// stream may be made or awaited.
    bool at_setup;
  };

  /// Gives each group its memory.
  [[gnu::cold]] MaybeError allocate(const Request& request, std::span<ProxyGroup> groups) {
    place_payloads(request, groups);
    std::size_t flag_bytes = 0;
    std::size_t staged_bytes = 0;
    for (const ProxyGroup& group : groups) {
      flag_bytes += group.flag_bytes();
      staged_bytes += group.payloads == nullptr ? group.payload_bytes() : 0;
    }
    DualAddress incoming = map_flags(request, flag_bytes);
    if (groups.empty()) return {};
    const Result<std::byte*> pinned =
        pin(request.driver, staged_bytes + flag_bytes * (incoming.proxy == nullptr ? 2 : 1));
    if (!pinned) return pinned.error();
    std::byte* staged = *pinned;
    std::byte* const outgoing = staged + staged_bytes;
    if (incoming.proxy == nullptr) incoming.proxy = incoming.kernel = outgoing + flag_bytes;
    std::size_t offset = 0;
    for (ProxyGroup& group : groups) {
      group.outgoing = outgoing + offset;
      group.incoming = {incoming.proxy + offset, incoming.kernel + offset};
      offset += group.flag_bytes();
      if (group.payloads == nullptr)
        group.payloads = std::exchange(staged, staged + group.payload_bytes());
    }
    // Registration is optional: without it, a link copies the payloads once more.
    if (staged_bytes == 0) return {};
    if (const auto registration =
            request.start.network.register_memory({{*pinned, staged_bytes}, {}, true}))
      staged_registrations_.push_back(*registration);
    return {};
  }

  /// Returns zeroed pinned memory that lives as long as the queues.
  [[gnu::cold]] Result<std::byte*> pin(const CudaDriver& driver, std::size_t bytes) {
    Result<PinnedPool::Buffer> pinned = PinnedPool::acquire(driver, bytes);
    if (!pinned) return pinned.error();
    pinned_bytes_ += bytes;
    return pinned_.emplace_back(std::move(*pinned)).get();
  }

  [[nodiscard]] std::size_t device_bytes() const {
    std::size_t bytes = 0;
    for (const DeviceBlock& block : payload_blocks_) bytes += block.memory->size();
    for (const DeviceBlock& block : flag_blocks_) bytes += block.memory->size();
    return bytes;
  }

  /// Says where the payloads and the flags of the queues so far are, and why, and what they take.
  [[nodiscard, gnu::cold]] std::string describe() const {
    std::string payloads = is_direct_ ? "by GPUDirect RDMA" : "";
    std::vector<int> holders;
    for (const DeviceBlock& block : payload_blocks_) {
      if (block.is_foreign && index_of(holders, block.holder) < 0) holders.push_back(block.holder);
    }
    if (!holders.empty())
      payloads += text(", some through the GPUs of ranks{} (PXN)", rank_list_text(holders));
    if (!obstacle_.empty()) {
      payloads += text("{}staged in pinned memory (no GPUDirect RDMA: {})",
                       is_direct_ ? ", and some " : "", obstacle_);
    }
    return text("payloads {}; flags {}; {} KiB pinned and {} KiB on the device",
                payloads.empty() ? "are placed on first use" : payloads,
                no_gdrcopy_ ? text("in pinned memory (no GDRCopy: {})", no_gdrcopy_->what())
                            : "on the device, by GDRCopy",
                pinned_bytes_ >> 10, device_bytes() >> 10);
  }

 private:
  /// Device memory comes in large pages, so later groups take what earlier ones have left.
  struct DeviceBlock {
    std::shared_ptr<ShareableMemory> memory;
    std::size_t used = 0;
    /// A rank that has the GPU, and whether that is another.
    int holder = 0;
    bool is_foreign = false;
    std::vector<std::string> nics{};
    /// These two are destroyed before the memory.
    std::shared_ptr<void> registration{};
    std::unique_ptr<GdrcopyMapping> mapping{};

    [[nodiscard]] bool has_room(std::size_t bytes) const { return used + bytes <= memory->size(); }
    std::size_t take(std::size_t bytes) { return std::exchange(used, used + bytes); }
  };

  static ShareableMemory::Made allocate_for_pci(const CudaDriver& driver, int device,
                                                std::size_t bytes) {
    if (!driver.supports(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)) {
      return Error{Errc::system, "the GPU or its driver does not offer it"};
    }
    return ShareableMemory::create(driver, device, bytes, true);
  }

  static GpuDirectRoute route_of(const Request& request, const ProxyGroup& group) {
    const DeviceStart& start = request.start;
    if (!start.network.reach(group.peer).takes_device_memory)
      return {.unusable_reason = "the transport does not take device memory"};
    GpuDirectRoute route = GpuDirectRoute::of(start.routing, start.context.config(),
                                              request.peers.rank, group.peer, group.ring);
    if (route.holder < 0 || request.peers.is_mapped(route.holder)) return route;
    return {.unusable_reason = text("there is no peer access to the GPU near {}", route.nic)};
  }

  /// Keeps each group's payloads on a GPU near its NIC if it can. The others stay without a place.
  void place_payloads(const Request& request, std::span<ProxyGroup> groups) {
    std::vector<GpuDirectRoute> routes;
    for (const ProxyGroup& group : groups) routes.push_back(route_of(request, group));
    for (std::size_t index = 0; index < groups.size(); ++index) {
      const GpuDirectRoute& route = routes[index];
      if (route.holder < 0) obstacle_ = route.unusable_reason;
      if (route.holder < 0 || index_of(refused_holders_, route.holder) >= 0) continue;
      const std::size_t bytes = groups[index].payload_bytes();
      DeviceBlock* block = nullptr;
      for (DeviceBlock& known : payload_blocks_) {
        if (known.holder == route.holder && index_of(known.nics, route.nic) >= 0 &&
            known.has_room(bytes))
          block = &known;
      }
      if (block == nullptr) {
        if (const MaybeError error = add_payload_block(request, groups.subspan(index),
                                                       std::span{routes}.subspan(index))) {
          obstacle_ = error->what();
          refused_holders_.push_back(route.holder);
          continue;
        }
        block = &payload_blocks_.back();
      }
      groups[index].payloads = block->memory->data() + block->take(bytes);
      is_direct_ = true;
    }
  }

  /// Adds a block for all the groups that have the first one's holder. This rank owns the block
  /// even on another rank's GPU, and that rank has no part in its use.
  MaybeError add_payload_block(const Request& request, std::span<const ProxyGroup> groups,
                               std::span<const GpuDirectRoute> routes) {
    const int holder = routes.front().holder;
    DeviceBlock block{.memory = {}, .holder = holder, .is_foreign = holder != request.peers.rank};
    std::size_t bytes = 0;
    for (std::size_t index = 0; index < groups.size(); ++index) {
      if (routes[index].holder != holder) continue;
      bytes += groups[index].payload_bytes();
      if (index_of(block.nics, routes[index].nic) < 0) block.nics.push_back(routes[index].nic);
    }
    const CudaDriver& driver = request.driver;
    const Result<int> device = driver.device_with(request.start.context.peer(holder).gpu_uuid);
    if (!device) return device.error();
    const ShareableMemory::Made made = allocate_for_pci(driver, *device, bytes);
    if (!made) return made.error();
    block.memory = keep_unless_at_setup(request, *made);
    const ShareableMemory& memory = **made;
    if (MaybeError error = memory.grant_access(request.device)) return error;
    const bool has_dma_buf = driver.supports(*device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED);
    const Descriptor file = has_dma_buf ? memory.export_dma_buf() : Descriptor{};
    const auto registration = request.start.network.register_memory(
        {{memory.data(), memory.size()}, block.nics, true, true, file.get()});
    if (!registration) return registration.error();
    block.registration = *registration;
    payload_blocks_.push_back(std::move(block));
    return {};
  }

  /// Returns zeroed device memory that the CPU maps, or nothing. Setup always tries, so that it is
  /// there that the mapping is tested.
  DualAddress map_flags(const Request& request, std::size_t bytes) {
    if (!no_gdrcopy_ && (flag_blocks_.empty() || !flag_blocks_.back().has_room(bytes)))
      no_gdrcopy_ = add_flag_block(request, max<std::size_t>(bytes, 1));
    if (no_gdrcopy_) return {};
    DeviceBlock& block = flag_blocks_.back();
    const std::size_t offset = block.take(bytes);
    std::memset(block.mapping->data() + offset, 0, bytes);
    drain_write_buffers();
    return {block.mapping->data() + offset, block.memory->data() + offset};
  }

  MaybeError add_flag_block(const Request& request, std::size_t bytes) {
    const Result<GdrcopyApi> api = GdrcopyApi::load();
    if (!api) return api.error();
    const ShareableMemory::Made made = allocate_for_pci(request.driver, request.device, bytes);
    if (!made) return made.error();
    const auto memory = keep_unless_at_setup(request, *made);
    auto mapping = GdrcopyMapping::create(
        *api, memory->data(), memory->size(),
        request.at_setup ? GdrcopyMapping::ReadBack{copy_now} : GdrcopyMapping::ReadBack{});
    if (!mapping) return mapping.error();
    flag_blocks_.push_back({.memory = memory, .mapping = std::move(*mapping)});
    return {};
  }

  /// Keeps memory from being freed if it turns out to be of no use.
  std::shared_ptr<ShareableMemory> keep_unless_at_setup(
      const Request& request, const std::shared_ptr<ShareableMemory>& memory) {
    if (!request.at_setup) kept_.push_back(memory);
    return memory;
  }

  // Registrations are destroyed before the memory that they refer to.
  std::vector<PinnedPool::Buffer> pinned_;
  std::vector<std::shared_ptr<ShareableMemory>> kept_;
  std::vector<DeviceBlock> payload_blocks_;
  std::vector<DeviceBlock> flag_blocks_;
  std::vector<std::shared_ptr<void>> staged_registrations_;
  std::vector<int> refused_holders_;
  std::size_t pinned_bytes_ = 0;
  bool is_direct_ = false;
  /// Why some payloads are staged, and why the flags are not on the device.
  std::string obstacle_;
  MaybeError no_gdrcopy_;
};

}  // namespace ccl::inline v1::detail
