#pragma once

#include "prims/exit.cuh"
#include "prims/pack.cuh"
#include "prims/peer_signals.cuh"

namespace ccl::inline v1 {

/// The ranks and the buffers of a `Window`, as your own kernel sees them. Pass it by value.
///
/// - All threads of a block call `put`, `signal`, `wait` and `barrier` together, with the same
///   arguments.
/// - A block signals and waits for the block of the same number on another rank. So the ranks
///   launch equal grids, of at most `max_blocks`, which fit on their GPUs at once.
/// - The signals belong to the communicator. On each rank, the kernels that use them must therefore
///   run one after the other, whichever windows they have.
/// - A wait returns false on all threads if the communicator fails or `CCL_TIMEOUT` passes, and so
///   do the block's later waits. The kernel should then return. `check()` names the rank at fault.
/// - A peer, a range or a grid that is out of bounds fails the communicator, as `abort()` does.
template <class T>
class DeviceView {
  using Kind = detail::SignalKind;
  using FaultKind = detail::FaultKind;
  using Signals = detail::kernels::PeerSignals;

 public:
  static constexpr int max_ranks = detail::max_window_ranks;
  static constexpr int max_blocks = detail::max_window_blocks;

  /// Not part of the interface.
  explicit DeviceView(const detail::WindowHandle& window) : window_{window} {}

  [[nodiscard]] CCL_HOST_DEVICE int rank() const { return window_.rank; }
  /// Returns the number of ranks.
  [[nodiscard]] CCL_HOST_DEVICE int size() const { return window_.size; }
  /// Returns the number of elements in each rank's buffer.
  [[nodiscard]] CCL_HOST_DEVICE std::size_t count() const { return window_.bytes / sizeof(T); }

  /// Returns the buffer of rank `peer`, which may be this rank and is not checked. Any thread may
  /// load and store there. Do not read a peer's writes through `__ldg` or a `__restrict__` pointer.
  [[nodiscard]] CCL_HOST_DEVICE T* buffer(int peer) const {
    return reinterpret_cast<T*>(window_.buffers[peer]);
  }

  /// Copies `elements` from `source` into the buffer of rank `peer`, from element `offset` on. Any
  /// thread may copy any element, so a `__syncthreads` must follow the writes to `source`, and
  /// precede the next. A `signal` or a `barrier` includes one.
  CCL_DEVICE void put(int peer, std::size_t offset, const T* source, std::size_t elements) const {
    if (!accepts(peer)) return;
    if (offset > count() || elements > count() - offset) return refuse(FaultKind::bad_range, peer);
    T* const target = buffer(peer) + offset;
    const auto addresses =
        reinterpret_cast<std::uintptr_t>(target) | reinterpret_cast<std::uintptr_t>(source);
    std::size_t copied = 0;
    if (sizeof(uint4) % sizeof(T) == 0 && addresses % sizeof(uint4) == 0) {
      const std::size_t vectors = elements * sizeof(T) / sizeof(uint4);
      copy(reinterpret_cast<uint4*>(target), reinterpret_cast<const uint4*>(source), vectors);
      copied = vectors * sizeof(uint4) / sizeof(T);
    }
    copy(target + copied, source + copied, elements - copied);
  }

  /// Ends one `wait` of the peer's block, which then sees all that this block has written. Signals
  /// are counted, so it may come before that wait.
  CCL_DEVICE void signal(int peer) const {
    __syncthreads();
    if (accepts(peer) && thread() == 0 && !has_failed()) send(Kind::signal, peer, size());
  }

  /// Waits for the next `signal` of the peer's block.
  [[nodiscard]] CCL_DEVICE bool wait(int peer) const {
    if (!accepts(peer)) return false;
    bool ok = true;
    if (thread() == 0) {
      const Signals signals{window_, block(), peer};
      ok = !has_failed() && signals.wait(Kind::signal, ++signals.counters().taken, context());
    }
    return all_agree(ok);
  }

  /// Waits until this block of every rank has called it, and then sees all that they have written.
  [[nodiscard]] CCL_DEVICE bool barrier() const {
    __syncthreads();
    if (!accepts(rank())) return false;
    const int first = static_cast<int>(thread());
    const int step = static_cast<int>(threads());
    bool ok = first >= size() || !has_failed();
    if (ok && first < size()) send(Kind::barrier, first, step);
    for (int peer = first; ok && peer < size(); peer += step) {
      const Signals signals{window_, block(), peer};
      ok = signals.wait(Kind::barrier, signals.sent(Kind::barrier), context());
    }
    return all_agree(ok);
  }

 private:
  CCL_DEVICE static unsigned thread() {
    return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  }
  CCL_DEVICE static unsigned threads() { return blockDim.x * blockDim.y * blockDim.z; }
  CCL_DEVICE static unsigned block() {
    return blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  }
  CCL_DEVICE static bool grid_fits() {
    return std::uint64_t{gridDim.x} * gridDim.y * gridDim.z <= max_blocks;
  }

  /// Keeps several loads of each thread in flight.
  template <class Unit>
  CCL_DEVICE static void copy(Unit* target, const Unit* source, std::size_t units) {
    constexpr int batch = sizeof(Unit) <= sizeof(uint4) ? 4 : 1;
    for (std::size_t first = thread(); first < units; first += batch * threads()) {
      detail::kernels::Uninitialised<Unit> held[batch];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (first + i * threads() < units) held[i].value = source[first + i * threads()];
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (first + i * threads() < units) target[first + i * threads()] = held[i].value;
      }
    }
  }

  /// Signals every `step`th rank from `first` on.
  CCL_DEVICE void send(Kind kind, int first, int step) const {
    detail::kernels::fence();
    for (int peer = first; peer < size(); peer += step) {
      const Signals signals{window_, block(), peer};
      signals.send(kind, ++signals.sent(kind));
    }
  }

  CCL_DEVICE detail::kernels::WaitContext context() const {
    return {window_.extras, detail::window_signature(window_.number)};
  }

  CCL_DEVICE std::uint32_t& failure() const {
    return Signals{window_, block(), rank()}.counters().failed;
  }
  CCL_DEVICE bool has_failed() const { return failure() != 0; }

  CCL_DEVICE bool accepts(int peer) const {
    if (grid_fits() && peer >= 0 && peer < size()) return true;
    refuse(grid_fits() ? FaultKind::bad_peer : FaultKind::bad_grid, peer);
    return false;
  }

  CCL_DEVICE void refuse(FaultKind kind, int peer) const {
    if (thread() != 0) return;
    const detail::kernels::WaitContext call = context();
    detail::kernels::report(call, kind, peer, call.sent());
    give_up();
  }

  CCL_DEVICE bool all_agree(bool ok) const {
    if (!__syncthreads_or(!ok)) return true;
    if (thread() == 0) give_up();
    __syncthreads();
    return false;
  }

  /// Relaxed: the two words of the status block guard no other data.
  CCL_DEVICE void give_up() const {
    if (grid_fits()) failure() = 1;
    detail::StatusBlock& status = *window_.extras->status_block;
    detail::kernels::store_relaxed(&status.call_failed, 1);
    while (detail::kernels::load_relaxed(&status.hold) != 0)
      __nanosleep(detail::kernels::millisecond);
  }

  detail::WindowHandle window_;
};

}  // namespace ccl::inline v1
