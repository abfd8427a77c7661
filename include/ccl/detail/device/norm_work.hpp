#pragma once

#include "kernel_set.hpp"
#include "window_handle.hpp"

// What the host and the kernels of all_reduce_rms_norm share.
//
// A block takes whole rows. A row is cut into pieces, in which each worker thread has one vector of
// 16 bytes. A round handles a few pieces, each in a slot of the threads' registers. The cut depends
// only on the row's length, and so does the order in which its squares are added.
namespace ccl::inline v1::detail {

inline constexpr int max_norm_ranks = 8;
inline constexpr int max_norm_blocks = 64;
inline constexpr int max_norm_workers = 512;
inline constexpr int max_norm_slots = 4;
inline constexpr std::uint32_t norm_vector_bytes = 16;

/// Each block has two inboxes, for odd and even rounds. A line holds a vector for each lane of a
/// warp. With two shots, each slot has a line for each warp's sums, and lines for the terms. Those
/// are for whole groups of as many warps as there are ranks, so seven ranks need the most.
inline constexpr std::uint32_t norm_line_bytes = 32 * norm_vector_bytes;
inline constexpr std::uint32_t norm_sum_lines = max_norm_workers / 32;
inline constexpr std::uint32_t norm_term_lines = round_up(norm_sum_lines, 7U);
inline constexpr std::uint32_t norm_inbox_bytes =
    max_norm_slots * (norm_sum_lines + norm_term_lines) * norm_line_bytes;

/// The arguments that an all-reduce does not have. They travel in place of the reduction.
struct NormOperands {
  std::byte* residual = nullptr;
  const std::byte* weight = nullptr;
  std::uint32_t length = 0;
  float epsilon = 0;
};

/// One call, as a kernel takes it.
struct NormWork {
  Signature signature{};
  NormOperands operands{};
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  std::uint64_t bytes = 0;
  std::uint32_t row_bytes = 0;
  float inverse_length = 0;
  /// Each block has this many rows, and the first `longer_blocks` have one more.
  std::uint32_t block_rows = 0;
  std::uint32_t longer_blocks = 0;
  std::uint32_t workers = 0;
  /// Dividing a small number by the ranks is multiplying it by this, and dropping 16 bits.
  std::uint32_t ranks_reciprocal = 0;
  std::uint32_t row_pieces = 0;
  std::uint32_t piece_bytes = 0;
  /// It is 0 if a row takes several rounds.
  std::uint32_t round_rows = 0;
  /// How far each slot's piece lies from the round's first: within its row, and in the buffers.
  std::uint32_t slot_column[max_norm_slots]{};
  std::uint32_t slot_offset[max_norm_slots]{};
  /// All rows of all buffers consist of whole, aligned vectors.
  bool aligned = false;
};

/// Sending everything to every peer saves a hop, as long as a thread has few vectors to receive.
struct OneShotShape {
  int ranks;
  int slots;
};
inline constexpr std::array<OneShotShape, 3> one_shot_shapes{{{2, 4}, {4, 2}, {8, 1}}};

struct NormKernels {
  std::array<const void*, one_shot_shapes.size()> one_shot{};
  const void* two_shot = nullptr;
  /// It follows an all-reduce where the ranks cannot reach each other's inboxes.
  const void* local = nullptr;
};

/// `get()` returns the all-reduce's kernels for a stored type, with `norm` set. norm_kernels.hpp
/// defines it.
template <class T>
struct NormKernelsOf;

}  // namespace ccl::inline v1::detail
