#pragma once

#include <ccl/detail/reduce/arithmetic.hpp>

#include "vector.cuh"

// Adds the ranks' sum to the residual, and normalises it. An exchange supplies the sum.
namespace ccl::inline v1::detail::kernels {

/// Steps through the rounds of a block's rows.
class NormRounds {
 public:
  CCL_DEVICE explicit NormRounds(const NormWork& work)
      : work_{work},
        row_offset_{
            std::uint64_t{blockIdx.x * work.block_rows + min(blockIdx.x, work.longer_blocks)} *
            work.row_bytes},
        rows_left_{work.block_rows + (blockIdx.x < work.longer_blocks ? 1 : 0)} {}

  /// The number of slots in use. An empty call has one round, with none.
  CCL_DEVICE int slots() const {
    if (!has_long_rows()) return min(work_.round_rows, rows_left_) * work_.row_pieces;
    return rows_left_ == 0 ? 0 : min<std::uint32_t>(work_.row_pieces - piece_, max_norm_slots);
  }

  CCL_DEVICE bool has_long_rows() const { return work_.round_rows == 0; }
  /// Where the round's first row begins in the buffers, and its first piece in that row.
  CCL_DEVICE std::uint64_t row_offset() const { return row_offset_; }
  CCL_DEVICE std::uint32_t column() const { return piece_ * work_.piece_bytes; }
  /// The bytes from the round's first row to the end of the block's last.
  CCL_DEVICE std::uint64_t bytes_left() const {
    return std::uint64_t{rows_left_} * work_.row_bytes;
  }

  CCL_DEVICE bool ends_row(int slot) const {
    return column() + work_.slot_column[slot] + work_.piece_bytes >= work_.row_bytes;
  }

  /// Returns false after the last round.
  CCL_DEVICE bool advance() {
    piece_ += max_norm_slots;
    if (piece_ < work_.row_pieces) return rows_left_ != 0;
    const std::uint32_t rows = max(work_.round_rows, 1U);
    if (rows_left_ <= rows) return false;
    piece_ = 0;
    rows_left_ -= rows;
    row_offset_ += rows * work_.row_bytes;
    return true;
  }

 private:
  const NormWork& work_;
  std::uint64_t row_offset_;
  std::uint32_t rows_left_;
  std::uint32_t piece_ = 0;
};

/// What each worker thread does. It reads a vector of the input before it writes the same vector of
/// the output, so calls work in place.
template <class T, int Slots, bool Aligned>
class NormRows {
 public:
  CCL_DEVICE explicit NormRows(const NormWork& work) : work_{work}, rounds_{work} {}

  /// Passes one barrier of the whole block in each round. Returns false on all threads if any has
  /// failed.
  template <class Exchange>
  CCL_DEVICE bool run(Exchange& exchange) {
    for (std::uint32_t round = 0;; ++round) {
      const int parity = round % 2;
      used_ = rounds_.slots();
      column_ = rounds_.column() + threadIdx.x * norm_vector_bytes;
      RowVector values[Slots];
      RowVector residuals[Slots];
      RowVector weights[Slots];
      load(values, first_of(work_.input), work_.slot_offset);
      load(residuals, first_of(work_.operands.residual), work_.slot_offset);
      exchange.send(values, used_, round);
      load(weights, work_.operands.weight + column_, work_.slot_column);
      const bool ok = exchange.receive(values, used_);
      add_residuals(values, residuals, parity);
      if (__syncthreads_or(!ok)) return false;
      if (Slots == max_norm_slots && rounds_.has_long_rows()) {
        finish_long_row(parity);
      } else {
        finish_rows(values, weights, parity);
      }
      if (!rounds_.advance()) return true;
    }
  }

 private:
  using Unit = UnsignedOfSize<sizeof(T)>;
  using Vectors = RowVector[Slots];

  /// Each warp's sum of squares, by the round's parity and by the slot in which a row ends.
  CCL_DEVICE static auto& warp_sums() {
    return shared_variable<float[2][max_norm_slots][max_norm_workers / warp_size]>();
  }

  /// Returns where this thread's vector of the first slot lies.
  template <class Byte>
  CCL_DEVICE Byte* first_of(Byte* buffer) const {
    return buffer + rounds_.row_offset() + column_;
  }

  /// These return the bytes from this thread's vector to the end of the row, or less than 1.
  CCL_DEVICE int rest_from(std::uint32_t column) const {
    return static_cast<int>(work_.row_bytes - column);
  }
  CCL_DEVICE int rest_of(int slot) const {
    return slot < used_ ? rest_from(column_ + work_.slot_column[slot]) : 0;
  }

  CCL_DEVICE static RowVector load(const std::byte* address, int rest) {
    if (rest <= 0) return {};
    if constexpr (Aligned) return *global<const RowVector>(address);
    return load_elements<Unit>(address, rest);
  }

  CCL_DEVICE static void store(std::byte* address, int rest, const RowVector& bits) {
    if (rest <= 0) return;
    if constexpr (!Aligned) return store_elements<Unit>(address, rest, bits);
    *global<RowVector>(address) = bits;
  }

  CCL_DEVICE void load(Vectors& vectors, const std::byte* first,
                       const std::uint32_t (&offsets)[max_norm_slots]) const {
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot)
      vectors[slot] = load(first + (slot == 0 ? 0 : offsets[slot]), rest_of(slot));
  }

  CCL_DEVICE void store_slot(std::byte* buffer, int slot, const RowVector& bits) const {
    store(first_of(buffer) + (slot == 0 ? 0 : work_.slot_offset[slot]), rest_of(slot), bits);
  }

  /// Replaces the sums by the new residuals. The squares are those of the rounded values, as a
  /// separate kernel would read them.
  CCL_DEVICE void add_residuals(Vectors& values, const Vectors& residuals, int parity) {
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      if (slot >= used_) break;
      values[slot] = add_vectors<T>(values[slot], residuals[slot]);
      store_slot(work_.operands.residual, slot, values[slot]);
      const auto wide = Floats<T>::of(values[slot]);
#pragma unroll
      for (int i = 0; i < wide.count; ++i) squares_ = fma(wide.values[i], wide.values[i], squares_);
      if (!rounds_.ends_row(slot)) continue;
      const float total = warp_sum(squares_);
      if (lane() == 0) warp_sums()[parity][slot][warp()] = total;
      squares_ = 0;
    }
  }

  CCL_DEVICE float scale_of_row(int parity, int last_slot) const {
    const bool exists = static_cast<std::uint32_t>(lane() * warp_size) < work_.workers;
    const float squares = warp_sum(exists ? warp_sums()[parity][last_slot][lane()] : 0);
    return reciprocal_sqrt(fma(squares, work_.inverse_length, work_.operands.epsilon));
  }

  CCL_DEVICE static RowVector scaled(const RowVector& residual, float scale,
                                     const RowVector& weight) {
    auto result = Floats<T>::of(residual);
    const auto factors = Floats<T>::of(weight);
#pragma unroll
    for (int i = 0; i < result.count; ++i)
      result.values[i] = multiply(multiply(result.values[i], scale), factors.values[i]);
    return result.rounded();
  }

  CCL_DEVICE void finish_rows(const Vectors& residuals, const Vectors& weights, int parity) const {
    float scale = 0;
#pragma unroll
    for (int slot = Slots - 1; slot >= 0; --slot) {
      if (slot >= used_) continue;
      if (rounds_.ends_row(slot)) scale = scale_of_row(parity, slot);
      store_slot(work_.output, slot, scaled(residuals[slot], scale, weights[slot]));
    }
  }

  /// After the last round of a row, each thread reads back the residuals that it has written.
  CCL_DEVICE void finish_long_row(int parity) const {
    if (used_ == 0 || !rounds_.ends_row(used_ - 1)) return;
    const float scale = scale_of_row(parity, used_ - 1);
    const std::uint64_t row = rounds_.row_offset();
#pragma unroll 1
    for (auto at = threadIdx.x * norm_vector_bytes; at < work_.row_bytes; at += work_.piece_bytes) {
      const RowVector residual = load(work_.operands.residual + row + at, rest_from(at));
      const RowVector weight = load(work_.operands.weight + at, rest_from(at));
      store(work_.output + row + at, rest_from(at), scaled(residual, scale, weight));
    }
  }

  const NormWork& work_;
  NormRounds rounds_;
  /// The round's slots, and where this thread's vector of the first lies in its row.
  int used_ = 0;
  std::uint32_t column_ = 0;
  /// This thread's part of the current row's sum of squares.
  float squares_ = 0;
};

/// Aligned rows have code of their own, since the time of a short call goes into instructions.
template <class T, class Exchange>
CCL_DEVICE bool normalise_rows(const NormWork& work, Exchange exchange) {
  if (work.aligned) return NormRows<T, Exchange::slots, true>{work}.run(exchange);
  return NormRows<T, Exchange::slots, false>{work}.run(exchange);
}

}  // namespace ccl::inline v1::detail::kernels
