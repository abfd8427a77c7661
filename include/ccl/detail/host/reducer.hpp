#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <span>

#include "../base/bind_fold.hpp"
#include "float_mode.hpp"

namespace ccl::inline v1::detail {

struct Operand {
  const std::byte* data = nullptr;
  Weight weight = 0;
};

/// `result` may be one of the operands.
struct FoldTask {
  std::span<const Operand> operands;
  std::byte* result = nullptr;
  std::size_t bytes = 0;
  bool finish = false;
};

using FoldFunction = void (*)(const void* fold, const FoldTask& task);

/// A fold with its type erased. Empty in a call that only moves data.
struct Reducer {
  FoldFunction run = nullptr;
  const void* fold = nullptr;
  /// Slices are multiples of this: whole elements, and whole cache lines where that is no burden.
  std::size_t granule = 64;
};

inline constexpr std::size_t largest_reducible_element = 65536;

template <class T>
[[gnu::always_inline]] inline T load_unaligned(const std::byte* source) {
  if constexpr (std::is_trivial_v<T>) {
    T value;
    std::memcpy(&value, source, sizeof value);
    return value;
  } else {
    struct Raw {
      std::byte bytes[sizeof(T)];
    };
    return __builtin_bit_cast(T, load_unaligned<Raw>(source));
  }
}

template <class Fold, class Accumulator>
[[gnu::always_inline]] inline Accumulator combine_on_host(const Fold& fold, const Accumulator& a,
                                                          const Accumulator& b) {
  if constexpr (is_functor_fold<Fold>) {
    return static_cast<Accumulator>(fold.op(a, b));
  } else {
    return fold.combine(a, b);
  }
}

template <class Fold>
[[gnu::always_inline]] inline void fold_element(const Fold& fold, const FoldTask& task,
                                                std::size_t offset) {
  using Value = typename Fold::Value;
  const Operand& first = task.operands[0];
  auto total = fold.lift(load_unaligned<Value>(first.data + offset), first.weight);
  for (const Operand& next : task.operands.subspan(1)) {
    total = combine_on_host(fold, total,
                            fold.lift(load_unaligned<Value>(next.data + offset), next.weight));
  }
  const Value result = task.finish ? fold.finish(total) : fold.lower(total);
  std::memcpy(task.result + offset, &result, sizeof result);
}

template <class Fold>
[[gnu::cold, gnu::noinline]] void fold_slowly(const Fold& fold, const FoldTask task,
                                              std::size_t begin, std::size_t end) {
  for (; begin < end; begin += sizeof(typename Fold::Value)) fold_element(fold, task, begin);
}

/// Adds `next` to running totals over `count` elements from `offset`. The totals come from the
/// first operand or else from `totals`, and go to the result or else to `totals`. The inner loop
/// has a fixed length, so compilers vectorise it even at -O2.
template <std::size_t Width, bool First, bool Last, bool Finish, class Fold>
[[gnu::always_inline]] inline void fold_pass(const Fold& exact, const FoldTask& task,
                                             const Operand next, std::size_t offset,
                                             std::size_t count,
                                             typename FastForm<Fold>::Accumulator* totals) {
  using Value = typename Fold::Value;
  const auto& fold = fast_form(exact);
  const Operand first = task.operands[0];
  std::byte* const result = task.result;
  for (std::size_t start = 0; start < count; start += Width, totals += First && Last ? 0 : Width) {
    const std::size_t base = offset + start * sizeof(Value);
    // Apart from the result, which may be an operand, so that no store comes between the loads.
    [[maybe_unused]] Value rounded[Width];
    [[maybe_unused]] UnsignedOfSize<sizeof *totals> overflows = 0;

    for (std::size_t i = 0; i < Width; ++i) {
      const std::size_t at = base + i * sizeof(Value);
      const auto total = combine_on_host(
          fold, First ? fold.lift(load_unaligned<Value>(first.data + at), first.weight) : totals[i],
          fold.lift(load_unaligned<Value>(next.data + at), next.weight));
      if constexpr (Last) {
        rounded[i] = Finish ? fold.finish(total) : fold.lower(total);
        if constexpr (is_wide_mean_fold<Fold>) overflows |= Fold::is_finite(total) ? 0U : 1U;
      } else {
        totals[i] = total;
      }
    }
    if constexpr (Last && is_wide_mean_fold<Fold>) {
      if (overflows != 0) {
        fold_slowly(exact, task, base, base + sizeof rounded);
        continue;
      }
    }
    if constexpr (Last) {
      for (std::size_t i = 0; i < Width; ++i)
        std::memcpy(result + base + i * sizeof(Value), &rounded[i], sizeof(Value));
    }
  }
}

/// Folds the whole vectors of two or more operands, and returns where they end.
template <std::size_t Width, bool Finish, class Fold>
[[gnu::always_inline]] inline std::size_t fold_vectors(const Fold& fold, const FoldTask& task) {
  constexpr std::size_t size = sizeof(typename Fold::Value);
  // Short enough that loads from several operands are in flight together.
  constexpr std::size_t block = 8 * Width;
  const std::size_t count = task.bytes / size / Width * Width;
  const std::size_t last = task.operands.size() - 1;
  alignas(64) typename FastForm<Fold>::Accumulator totals[block];
  if (last == 1)
    fold_pass<Width, true, true, Finish>(fold, task, task.operands[1], 0, count, totals);
  for (std::size_t done = 0; last > 1 && done < count; done += block) {
    const std::size_t now = smaller(block, count - done);
    fold_pass<Width, true, false, false>(fold, task, task.operands[1], done * size, now, totals);
    for (std::size_t i = 2; i < last; ++i) {
      fold_pass<Width, false, false, false>(fold, task, task.operands[i], done * size, now, totals);
    }
    fold_pass<Width, false, true, Finish>(fold, task, task.operands[last], done * size, now,
                                          totals);
  }
  return count * size;
}

template <class Fold, std::size_t VectorBytes>
[[gnu::always_inline]] inline void fold_range(const void* erased, const FoldTask& shared_task) {
  using Value = typename Fold::Value;
  const Fold& fold = *static_cast<const Fold*>(erased);
  const StandardFloatMode mode;
  // A copy, which the stores below cannot be suspected of changing.
  const FoldTask task = shared_task;
  std::size_t offset = 0;
  if constexpr (std::is_trivial_v<Value> && VectorBytes % sizeof(Value) == 0) {
    constexpr std::size_t width = VectorBytes / sizeof(Value);
    if (task.bytes >= VectorBytes && task.operands.size() > 1) {
      offset = is_mean_fold<Fold> && task.finish
                   ? fold_vectors<width, is_mean_fold<Fold>>(fold, task)
                   : fold_vectors<width, false>(fold, task);
    }
  }
  for (; offset < task.bytes; offset += sizeof(Value)) fold_element(fold, task, offset);
}

// GCC would fuse products with sums where the CPU can, and ranks would then differ in their bits.
// It would also turn the loop that stores a vector into a slower memcpy.
#if defined(__GNUC__) && !defined(__clang__)
#define CCL_UNFUSED \
  __attribute__((optimize("O2", "fp-contract=off", "no-tree-loop-distribute-patterns")))
#else
#define CCL_UNFUSED
#endif

template <class Fold>
CCL_UNFUSED void fold_baseline(const void* fold, const FoldTask& task) {
  fold_range<Fold, 32>(fold, task);
}

#if defined(__x86_64__)
template <class Fold>
CCL_UNFUSED __attribute__((target("avx2"))) void fold_avx2(const void* fold, const FoldTask& task) {
  fold_range<Fold, 32>(fold, task);
}

template <class Fold>
CCL_UNFUSED __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))) void fold_avx512(
    const void* fold, const FoldTask& task) {
  fold_range<Fold, 64>(fold, task);
}
#endif

#undef CCL_UNFUSED

enum class VectorLevel { baseline, avx2, avx512 };

inline VectorLevel best_vector_level() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return VectorLevel::avx512;
  }
  if (__builtin_cpu_supports("avx2")) return VectorLevel::avx2;
#endif
  return VectorLevel::baseline;
}

/// It points to `fold`.
template <class Fold>
Reducer make_reducer(const Fold& fold, [[maybe_unused]] VectorLevel level = best_vector_level()) {
  constexpr std::size_t element = sizeof(typename Fold::Value);
  constexpr std::size_t lines = common_multiple(element, std::size_t{64});
  Reducer reducer{&fold_baseline<Fold>, &fold, lines <= 4096 ? lines : element};
#if defined(__x86_64__)
  if (level == VectorLevel::avx2) reducer.run = &fold_avx2<Fold>;
  if (level == VectorLevel::avx512) reducer.run = &fold_avx512<Fold>;
#endif
  return reducer;
}

}  // namespace ccl::inline v1::detail
