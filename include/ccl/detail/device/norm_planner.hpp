#pragma once

#include "norm_lines.hpp"
#include "peer_window.hpp"

namespace ccl::inline v1::detail {

/// How the kernel of an all_reduce_rms_norm is launched.
struct NormLaunch {
  NormWork work;
  const void* kernel = nullptr;
  int blocks = 1;
  int threads = 0;
};

/// Chooses the kernel of an all_reduce_rms_norm, and cuts its rows. All ranks arrive at the same.
class NormPlanner {
 public:
  explicit NormPlanner(const DeviceConnectivity& fabric) {
    const DeviceResources& resources = *fabric.resources;
    if (!fabric.all_mapped || resources.layout.norm_blocks == 0) return;
    blocks_ = resources.layout.norm_blocks;
    inboxes_ = handle_with_counters(resources, resources.layout.norm_counters);
    for (int peer = 0; peer < inboxes_.size; ++peer)
      inboxes_.buffers[peer] = resources.memory.of(peer) + resources.layout.norm_inboxes;
  }

  /// Returns whether one kernel does it all. Otherwise an all-reduce must come first.
  [[nodiscard]] bool is_fused() const { return blocks_ != 0; }
  [[nodiscard]] const WindowHandle& inboxes() const { return inboxes_; }

  [[nodiscard]] std::string describe() const {
    if (is_fused())
      return text("device all_reduce_rms_norm: one kernel, up to {} blocks\n", blocks_);
    return KernelRegistry::has_norm() ? "device all_reduce_rms_norm: two kernels\n" : "";
  }

  [[nodiscard]] static bool is_norm(const DeviceCall& task) {
    return task.call.signature.collective == Collective::all_reduce_rms_norm;
  }
  [[nodiscard]] static const NormOperands& operands_of(const DeviceCall& task) {
    return *reinterpret_cast<const NormOperands*>(task.reduction.data());
  }

  /// Returns the all-reduce into the output that precedes the kernel if that is not fused. It adds
  /// in rank order and rounds once, as the fused kernels do.
  [[nodiscard]] static DeviceCall all_reduce_of(const DeviceCall& task) {
    DeviceCall sum = task;
    const Signature& call = task.call.signature;
    sum.call.signature = {.count = task.call.written.bytes / call.element_size,
                          .element_size = call.element_size,
                          .element = call.element,
                          .op = OpCode::sum};
    sum.call.single_reduction = true;
    sum.reduction = {};
    return sum;
  }

  [[nodiscard]] NormLaunch plan(const DeviceCall& task) const {
    NormLaunch launch{cut_rows(task)};
    NormWork& work = launch.work;
    const auto rows = static_cast<std::uint32_t>(work.bytes / work.row_bytes);
    const auto blocks = std::clamp<std::uint32_t>(
        rows, 1, static_cast<std::uint32_t>(is_fused() ? blocks_ : max_local_blocks));
    work.block_rows = rows / blocks;
    work.longer_blocks = rows % blocks;
    launch.blocks = static_cast<int>(blocks);
    launch.threads = static_cast<int>(work.workers) + (is_fused() ? 32 : 0);

    const NormKernels& kernels = *task.kernels->norm;
    launch.kernel = is_fused() ? kernels.two_shot : kernels.local;
    int slots = max_norm_slots;
    const std::uint64_t pieces = std::uint64_t{divide_up(rows, blocks)} * work.row_pieces;
    for (std::size_t i = 0; is_fused() && i < one_shot_shapes.size(); ++i) {
      const OneShotShape shape = one_shot_shapes[i];
      if (inboxes_.size > shape.ranks) continue;
      // Two ranks send no more in one shot than in two.
      if (shape.ranks == 2 || pieces <= static_cast<std::uint64_t>(shape.slots)) {
        launch.kernel = kernels.one_shot[i];
        slots = shape.slots;
      }
      break;
    }
    work.round_rows = static_cast<std::uint32_t>(slots) / work.row_pieces;
    return launch;
  }

 private:
  /// These blocks wait for nobody, so they need not fit on the GPU at once.
  static constexpr int max_local_blocks = 512;

  [[nodiscard]] NormWork cut_rows(const DeviceCall& task) const {
    const Call& call = task.call;
    const NormOperands& operands = operands_of(task);
    NormWork work{
        .signature = call.signature,
        .operands = operands,
        .input = reinterpret_cast<const std::byte*>(is_fused() ? call.input : call.output),
        .output = reinterpret_cast<std::byte*>(call.output),
        .bytes = call.written.bytes,
        .row_bytes = operands.length * call.signature.element_size,
        .inverse_length = 1 / static_cast<float>(operands.length)};
    const std::uint32_t vectors = divide_up(work.row_bytes, norm_vector_bytes);
    work.row_pieces = divide_up<std::uint32_t>(vectors, max_norm_workers);
    work.workers = round_up(divide_up(vectors, work.row_pieces), 32U);
    work.piece_bytes = work.workers * norm_vector_bytes;
    for (std::uint32_t slot = 0; slot < max_norm_slots; ++slot) {
      work.slot_column[slot] = slot % work.row_pieces * work.piece_bytes;
      work.slot_offset[slot] = slot / work.row_pieces * work.row_bytes + work.slot_column[slot];
    }
    if (is_fused()) work.ranks_reciprocal = TwoShotLines::reciprocal_of(inboxes_.size);
    const std::uintptr_t addresses = call.input | call.output |
                                     reinterpret_cast<std::uintptr_t>(operands.residual) |
                                     reinterpret_cast<std::uintptr_t>(operands.weight);
    work.aligned = (addresses | work.row_bytes) % norm_vector_bytes == 0;
    return work;
  }

  int blocks_ = 0;
  WindowHandle inboxes_;
};

}  // namespace ccl::inline v1::detail
