#pragma once

#include "pairwise.hpp"

// A float result from narrow inputs, on the host. The operands are converted block by block, and
// the reduction of floats does the rest.
namespace ccl::inline v1::detail {

using WidenFunction = void (*)(const std::byte* from, float* to, std::size_t count);

template <class T, class Halves>
[[gnu::always_inline]] inline void widen_range(const std::byte* __restrict from,
                                               float* __restrict to, std::size_t count) {
  // Loops of a fixed length are vectorised even at -O2.
  constexpr std::size_t width = 64;
  std::size_t done = 0;
  for (; done + width <= count; done += width) {
    float* const wide = to + done;
    if constexpr (std::same_as<Halves, NoHalves> || std::same_as<T, bfloat16>) {
      for (std::size_t i = 0; i < width; ++i)
        wide[i] = widen(load_unaligned<T>(from + (done + i) * sizeof(T)));
    } else {
      using Vector = ShortFloatVector<T, Halves>;
      for (std::size_t first = 0; first < width; first += Vector::lanes) {
        alignas(64) float lanes[Vector::lanes];
        Vector::widen(from + (done + first) * sizeof(T), sizeof(T) == 1 ? lanes : wide + first);
        for (std::size_t i = 0; sizeof(T) == 1 && i < Vector::lanes / 2; ++i) {
          wide[first + 2 * i] = lanes[i] * Vector::scale;
          wide[first + 2 * i + 1] = lanes[Vector::lanes / 2 + i] * Vector::scale;
        }
      }
    }
  }
  for (; done < count; ++done) to[done] = widen(load_unaligned<T>(from + done * sizeof(T)));
}

template <class T>
void widen_baseline(const std::byte* from, float* to, std::size_t count) {
  widen_range<T, BaselineHalves>(from, to, count);
}

#if defined(__x86_64__)
template <class T>
__attribute__((target("avx2"))) void widen_avx2(const std::byte* from, float* to,
                                                std::size_t count) {
  widen_range<T, Avx2Halves>(from, to, count);
}
#endif

inline void reduce_widened(const Reducer& reducer, const ReduceTask& task, WidenFunction widen) {
  const StandardFloatMode mode;
  const std::size_t count = task.operands.size();
  std::array<Operand, 32> few;
  std::vector<Operand> many(count > few.size() ? count : 0);
  const std::span<Operand> operands = many.empty() ? std::span{few}.first(count) : many;
  BlockRoom room{count, 64 * sizeof(float)};
  const std::size_t total = task.bytes * reducer.growth;
  for (std::size_t done = 0; done < total; done += room.block_bytes()) {
    const std::size_t bytes = min(room.block_bytes(), total - done);
    const std::size_t offset = done / reducer.growth;
    for (std::size_t i = 0; i < count; ++i) {
      std::byte* const block = room.data() + i * room.block_bytes();
      widen(task.operands[i].data + offset, reinterpret_cast<float*>(block), bytes / sizeof(float));
      operands[i] = {block, task.operands[i].weight};
    }
    reduce_in_order(reducer, {operands, task.result + done, bytes, task.finish, task.pairwise});
  }
}

/// Makes a reducer of floats take operands of type `T`.
template <class T>
Reducer widening(Reducer reducer) {
  reducer.growth = sizeof(float) / sizeof(T);
  reducer.widen = [](const Reducer& own, const ReduceTask& task) {
    WidenFunction widen = &widen_baseline<T>;
#if defined(__x86_64__)
    if (best_vector_level() != VectorLevel::baseline) widen = &widen_avx2<T>;
#endif
    reduce_widened(own, task, widen);
  };
  return reducer;
}

}  // namespace ccl::inline v1::detail
