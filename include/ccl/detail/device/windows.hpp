#pragma once

#include "setup.hpp"

namespace ccl::inline v1::detail {

/// The registered buffers, which are mapped into the other ranks' processes. A window has the same
/// number on every rank, and the number is reused only once all ranks have dropped it.
class Windows {
 public:
  Windows(const DeviceConnectivity& fabric, TransportContext& context, bool enabled)
      : fabric_{fabric}, context_{context}, enabled_{enabled} {}

  /// Returns whether zero copy is possible for any buffer. The answer is the same on every rank.
  [[nodiscard]] bool may_share() const { return fabric_.shared_addresses || ever_registered_; }

  /// Returns the `BufferAccess` code for the parts of the buffers that the peers would touch.
  [[nodiscard]] std::uint16_t access(ByteView input, ByteView output) const {
    if (fabric_.shared_addresses) {
      const auto reachable = [&](ByteView buffer) {
        return fabric_.one_gpu ||
               PointerAttributes::of(fabric_.driver, buffer.data()).is_legacy_allocation != 0;
      };
      return reachable(input) && reachable(output) ? BufferAccess::plain : BufferAccess::none;
    }
    const int input_window = window_of(input);
    const int output_window = window_of(output);
    if (input_window < 0 || output_window < 0) return BufferAccess::none;
    return BufferAccess::through(input_window, output_window);
  }

  /// Registers a buffer. It is collective, and returns null on every rank if the buffers need no
  /// window or cannot have one.
  Result<std::shared_ptr<void>> open(ByteView buffer, const AllGather& all_gather) {
    const BufferInfo own = describe_buffer(buffer);
    const Result<Bytes> gathered = all_gather(std::as_bytes(std::span{&own, 1}));
    if (!gathered) return gathered.error();
    std::vector<BufferInfo> infos(static_cast<std::size_t>(context_.size()));
    std::memcpy(infos.data(), gathered->data(), gathered->size());
    std::uint64_t free = ~std::uint64_t{0};
    for (const BufferInfo& info : infos) free &= info.free_windows;
    if (free == 0) return std::shared_ptr<void>{};

    const int number = std::countr_zero(free);
    auto window = std::make_shared<Window>(fabric_.device, buffer, fabric_.resources->order);
    const std::byte mapped{map(number, infos, *window)};
    const Result<Bytes> all_mapped = all_gather({&mapped, 1});
    if (!all_mapped) return all_mapped.error();
    if (std::ranges::count(*all_mapped, std::byte{0}) != 0) return std::shared_ptr<void>{};
    item(windows_, number) = window;
    ever_registered_ = true;
    return std::shared_ptr<void>{window.get(), [window](void*) { window->drop(); }};
  }

 private:
  struct BufferInfo {
    /// A bit for each unused window. It is 0 if the buffer cannot be shared.
    std::uint64_t free_windows;
    std::uintptr_t allocation;
    std::uintptr_t address;
    cudaIpcMemHandle_t handle;
  };

  /// Dropping a window never waits. If kernels that may use the peers' buffers are still running,
  /// the mappings stay until the next registration or the communicator's end.
  struct Window {
    Window(int own_device, ByteView own_buffer, const std::shared_ptr<StreamOrder>& own_order)
        : device{own_device}, buffer{own_buffer}, order{own_order} {}
    Window(const Window&) = delete;
    Window& operator=(const Window&) = delete;
    ~Window() {
      if (unmap()) return;
      // A kernel is stuck behind the user's own work, and will need the mappings when it runs.
      for (IpcMapping& mapping : mappings) [[maybe_unused]]
        const void* const leaked = mapping.release();
    }

    /// Any thread may call it. Relaxed, here and below: the lock in `unmap` orders the flag before
    /// every later launch, and guards the mappings.
    void drop() {
      dropped.store(true, std::memory_order_relaxed);
      (void)unmap();
    }
    [[nodiscard]] bool is_dropped() const { return dropped.load(std::memory_order_relaxed); }

    bool unmap() {
      const DeviceScope scope{device};
      const RelaxedCapture relaxed;
      // Closing them can wait for the user's kernels, so it comes after the lock is released.
      std::vector<IpcMapping> closing;
      const auto alive = order.lock();
      const auto lock = alive ? alive->try_lock() : std::unique_lock<std::mutex>{};
      if (alive && (!lock || (!mappings.empty() && !alive->is_idle()))) return false;
      closing.swap(mappings);
      return true;
    }

    int device;
    ByteView buffer;
    std::weak_ptr<StreamOrder> order;
    std::vector<IpcMapping> mappings;
    std::atomic<bool> dropped{false};
  };

  BufferInfo describe_buffer(ByteView buffer) {
    BufferInfo info{};
    const PointerAttributes pointer = PointerAttributes::of(fabric_.driver, buffer.data());
    if (!enabled_ || !fabric_.all_mapped || fabric_.one_process || buffer.empty() ||
        !pointer.on_device() || pointer.device != fabric_.device ||
        cuda_failure(cudaIpcGetMemHandle(&info.handle, reinterpret_cast<void*>(pointer.allocation)),
                     "")) {
      return info;
    }
    info.allocation = pointer.allocation;
    info.address = reinterpret_cast<std::uintptr_t>(buffer.data());
    for (std::size_t i = 0; i < windows_.size(); ++i) {
      if (windows_[i] && windows_[i]->is_dropped() && windows_[i]->unmap()) windows_[i].reset();
      if (!windows_[i]) info.free_windows |= std::uint64_t{1} << i;
    }
    return info;
  }

  bool map(int number, const std::vector<BufferInfo>& infos, Window& window) const {
    std::vector<std::uintptr_t> bases;
    for (const BufferInfo& info : infos) {
      const Peer& peer = context_.peer(static_cast<int>(bases.size()));
      bases.push_back(info.address);
      if (peer.process == context_.self().process) {
        // A process cannot open its own handles, and its other GPUs need peer access.
        if (peer.gpu_uuid != context_.self().gpu_uuid) return false;
        continue;
      }
      void* mapped = nullptr;
      if (cuda_failure(cudaIpcOpenMemHandle(&mapped, info.handle, cudaIpcMemLazyEnablePeerAccess),
                       "")) {
        return false;
      }
      window.mappings.emplace_back(mapped);
      bases.back() += reinterpret_cast<std::uintptr_t>(mapped) - info.allocation;
    }
    const DeviceResources& own = *fabric_.resources;
    const std::size_t bytes = bases.size() * sizeof(std::uintptr_t);
    return !copy_now(own.own(own.layout.windows + static_cast<std::size_t>(number) * bytes),
                     bases.data(), bytes);
  }

  [[nodiscard]] int window_of(ByteView buffer) const {
    for (std::size_t i = 0; i < windows_.size(); ++i) {
      const Window* const window = windows_[i].get();
      if (window != nullptr && !window->is_dropped() &&
          std::less_equal{}(window->buffer.data(), buffer.data()) &&
          std::less_equal{}(std::to_address(buffer.end()), std::to_address(window->buffer.end()))) {
        return static_cast<int>(i);
      }
    }
    return -1;
  }

  const DeviceConnectivity& fabric_;
  TransportContext& context_;
  bool enabled_;
  bool ever_registered_ = false;
  std::array<std::shared_ptr<Window>, max_windows> windows_;
};

}  // namespace ccl::inline v1::detail
