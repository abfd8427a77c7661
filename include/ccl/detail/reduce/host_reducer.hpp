#pragma once

#include <cstring>
#include <new>
#include <span>

#include "bind.hpp"
#include "float_mode.hpp"
#include "short_floats.hpp"

namespace ccl::inline v1::detail {

struct Operand {
  const std::byte* data = nullptr;
  Weight weight = 0;
};

/// `result` may be one of the operands.
struct ReduceTask {
  std::span<const Operand> operands;
  std::byte* result = nullptr;
  /// The size of each operand.
  std::size_t bytes = 0;
  bool finish = false;
  /// A `ReduceFunction` ignores this: see pairwise.hpp.
  bool pairwise = false;
};

using ReduceFunction = void (*)(const void* reduction, const ReduceTask& task);

/// A reduction's host loop, with its type erased. It is empty in a call that only moves data.
struct Reducer {
  ReduceFunction run = nullptr;
  const void* reduction = nullptr;
  /// Slices are multiples of this: whole elements, and whole cache lines where that is no burden.
  std::size_t granule = 64;
  /// Whether several threads may each run it on a piece of a slice. A user's functor may have
  /// state, so it gets one thread.
  bool is_divisible = false;
  /// How many times larger the result is than an operand. If it is larger, `widen` runs the task.
  std::uint8_t growth = 1;
  void (*widen)(const Reducer& reducer, const ReduceTask& task) = nullptr;
};

inline constexpr std::size_t largest_reducible_element = 65536;

template <class T>
[[gnu::always_inline]] inline T load_unaligned(const std::byte* source) {
  if constexpr (std::is_trivial_v<T>) {
    T value;
    std::memcpy(&value, source, sizeof value);
    return value;
  } else {
    // The type may have no default constructor, and a pair cannot be bit-cast.
    alignas(T) std::byte bytes[sizeof(T)];
    std::memcpy(bytes, source, sizeof bytes);
    return *std::launder(reinterpret_cast<const T*>(bytes));
  }
}

template <class Reduction, class Accumulator>
[[gnu::always_inline]] inline Accumulator combine_on_host(const Reduction& reduction,
                                                          const Accumulator& a,
                                                          const Accumulator& b) {
  if constexpr (is_functor_reduction<Reduction>) {
    return static_cast<Accumulator>(reduction.op(a, b));
  } else {
    return reduction.combine(a, b);
  }
}

/// Adds one element of each of `operands` to `total`, and stores the result.
template <class Reduction>
[[gnu::always_inline]] inline void fold_element(const Reduction& reduction,
                                                typename Reduction::Accumulator total,
                                                std::span<const Operand> operands,
                                                const ReduceTask& task, std::size_t offset) {
  using Value = typename Reduction::Value;
  for (const Operand& next : operands) {
    total = combine_on_host(
        reduction, total,
        reduction.to_accumulator(load_unaligned<Value>(next.data + offset), next.weight));
  }
  const Value result = task.finish ? reduction.finish(total) : reduction.to_element(total);
  std::memcpy(task.result + offset, static_cast<const void*>(&result), sizeof result);
}

template <class Reduction>
[[gnu::always_inline]] inline void reduce_element(const Reduction& reduction,
                                                  const ReduceTask& task, std::size_t offset) {
  using Value = typename Reduction::Value;
  const Operand& first = task.operands[0];
  fold_element(reduction,
               reduction.to_accumulator(load_unaligned<Value>(first.data + offset), first.weight),
               task.operands.subspan(1), task, offset);
}

template <class Reduction>
[[gnu::cold, gnu::noinline]] void reduce_slowly(const Reduction& reduction, const ReduceTask task,
                                                std::size_t begin, std::size_t end) {
  for (; begin < end; begin += sizeof(typename Reduction::Value))
    reduce_element(reduction, task, begin);
}

/// Adds `next` to running totals over `count` elements from `offset`. The totals come from the
/// first operand or else from `totals`, and go to the result or else to `totals`. The inner loop
/// has a fixed length, so compilers vectorise it even at -O2.
template <std::size_t Width, class Halves, bool First, bool Last, bool Finish, class Reduction>
[[gnu::always_inline]] inline void reduce_pass(const Reduction& exact, const ReduceTask& task,
                                               const Operand next, std::size_t offset,
                                               std::size_t count,
                                               typename FastForm<Reduction>::Accumulator* totals) {
  using Value = typename Reduction::Value;
  const auto& reduction = fast_form(exact);
  const Operand first = First ? task.operands[0] : Operand{};
  std::byte* const result = task.result;
  for (std::size_t start = 0; start < count; start += Width, totals += First && Last ? 0 : Width) {
    const std::size_t base = offset + start * sizeof(Value);
    // The result may be an operand, so values are kept here until all loads are done.
    [[maybe_unused]] Value rounded[Width];
    [[maybe_unused]] UnsignedOfSize<sizeof *totals> overflows = 0;

    for (std::size_t i = 0; i < Width; ++i) {
      const std::size_t at = base + i * sizeof(Value);
      const auto total = combine_on_host(
          reduction,
          First ? reduction.to_accumulator(load_unaligned<Value>(first.data + at), first.weight)
                : totals[i],
          reduction.to_accumulator(load_unaligned<Value>(next.data + at), next.weight));
      if constexpr (Last) {
        rounded[i] = Finish ? reduction.finish(total) : reduction.to_element(total);
        if constexpr (is_wide_mean_reduction<Reduction>)
          overflows |= Reduction::is_finite(total) ? 0U : 1U;
      } else {
        totals[i] = total;
      }
    }
    if constexpr (Last && is_wide_mean_reduction<Reduction>) {
      if (overflows != 0) {
        reduce_slowly(exact, task, base, base + sizeof rounded);
        continue;
      }
    }
    if constexpr (Last) {
      for (std::size_t i = 0; i < Width; ++i)
        std::memcpy(result + base + i * sizeof(Value), &rounded[i], sizeof(Value));
    }
  }
}

/// The same for short floats, which are converted a vector at a time.
template <std::size_t Width, class Halves, bool First, bool Last, bool Finish, class Reduction>
  requires ConvertsVectors<Reduction, Halves>
[[gnu::always_inline]] inline void reduce_pass(const Reduction& exact, const ReduceTask& task,
                                               const Operand next, std::size_t offset,
                                               std::size_t count,
                                               typename FastForm<Reduction>::Accumulator* totals) {
  using Value = typename Reduction::Value;
  using Vector = ShortFloatVector<Value, Halves>;
  constexpr std::size_t lanes = Vector::lanes;
  static_assert(Width % lanes == 0);
  constexpr float scale = commutes_with_scaling<Reduction> ? 1 : Vector::scale;
  const auto reduction = on_floats(exact);
  float divisor = scale;
  if constexpr (Finish) divisor *= exact.ranks;
  const Operand first = First ? task.operands[0] : Operand{};
  for (std::size_t start = 0; start < count; start += lanes, totals += First && Last ? 0 : lanes) {
    const std::size_t base = offset + start * sizeof(Value);
    alignas(64) float left[lanes];
    alignas(64) float right[lanes];
    if constexpr (First) Vector::widen(first.data + base, left);
    Vector::widen(next.data + base, right);
    // Unrolled, the vectors stay in registers. nvcc would warn of the pragma.
#if !defined(__NVCC__)
#pragma GCC unroll 4
#endif
    for (std::size_t i = 0; i < lanes; ++i) {
      const float total = reduction.combine(
          First ? reduction.to_accumulator(left[i] * scale, first.weight) : totals[i],
          reduction.to_accumulator(right[i] * scale, next.weight));
      if constexpr (Last) {
        right[i] = Vector::prepare(total / divisor);
      } else {
        totals[i] = total;
      }
    }
    if constexpr (Last) Vector::narrow(right, task.result + base);
  }
}

/// Reduces the whole vectors of two or more operands, and returns where they end.
template <std::size_t Width, class Halves, bool Finish, class Reduction>
[[gnu::always_inline]] inline std::size_t reduce_vectors(const Reduction& reduction,
                                                         const ReduceTask& task) {
  constexpr std::size_t size = sizeof(typename Reduction::Value);
  // A block is short enough that loads from several operands are in flight together.
  constexpr std::size_t block = 8 * Width;
  const std::size_t count = task.bytes / size / Width * Width;
  const std::size_t last = task.operands.size() - 1;
  alignas(64) typename FastForm<Reduction>::Accumulator totals[block];
  if (last == 1)
    reduce_pass<Width, Halves, true, true, Finish>(reduction, task, task.operands[1], 0, count,
                                                   totals);
  for (std::size_t done = 0; last > 1 && done < count; done += block) {
    const std::size_t now = min(block, count - done);
    reduce_pass<Width, Halves, true, false, false>(reduction, task, task.operands[1], done * size,
                                                   now, totals);
    for (std::size_t i = 2; i < last; ++i) {
      reduce_pass<Width, Halves, false, false, false>(reduction, task, task.operands[i],
                                                      done * size, now, totals);
    }
    reduce_pass<Width, Halves, false, true, Finish>(reduction, task, task.operands[last],
                                                    done * size, now, totals);
  }
  return count * size;
}

template <class Reduction, std::size_t VectorBytes, class Halves>
[[gnu::always_inline]] inline void reduce_range(const void* erased, const ReduceTask& shared_task) {
  using Value = typename Reduction::Value;
  const Reduction& reduction = *static_cast<const Reduction*>(erased);
  const StandardFloatMode mode;
  // The compiler knows that the stores below cannot change this copy.
  const ReduceTask task = shared_task;
  std::size_t offset = 0;
  if constexpr (std::is_trivial_v<Value> && VectorBytes % sizeof(Value) == 0) {
    constexpr std::size_t width = VectorBytes / sizeof(Value);
    if (task.bytes >= VectorBytes && task.operands.size() > 1) {
      offset = is_mean_reduction<Reduction> && task.finish
                   ? reduce_vectors<width, Halves, is_mean_reduction<Reduction>>(reduction, task)
                   : reduce_vectors<width, Halves, false>(reduction, task);
    }
  }
  for (; offset < task.bytes; offset += sizeof(Value)) reduce_element(reduction, task, offset);
}

// GCC would fuse products with sums where the CPU can, and ranks would then differ in their bits.
// It would also turn the loop that stores a vector into a slower memcpy.
#if defined(__GNUC__) && !defined(__clang__)
#define CCL_UNFUSED \
  __attribute__((optimize("O2", "fp-contract=off", "no-tree-loop-distribute-patterns")))
#else
#define CCL_UNFUSED
#endif

template <class Reduction>
CCL_UNFUSED void reduce_baseline(const void* reduction, const ReduceTask& task) {
  reduce_range<Reduction, 32, BaselineHalves>(reduction, task);
}

#if defined(__x86_64__)
template <class Reduction>
CCL_UNFUSED __attribute__((target("avx2"))) void reduce_avx2(const void* reduction,
                                                             const ReduceTask& task) {
  reduce_range<Reduction, 32, Avx2Halves>(reduction, task);
}

template <class Reduction>
CCL_UNFUSED __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))) void reduce_avx512(
    const void* reduction, const ReduceTask& task) {
  reduce_range<Reduction, 64, Avx512Halves>(reduction, task);
}
#endif

enum class VectorLevel { baseline, avx2, avx512 };

inline VectorLevel best_vector_level() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    return VectorLevel::avx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c")) return VectorLevel::avx2;
#endif
  return VectorLevel::baseline;
}

constexpr std::size_t granule_of(std::size_t element) {
  const std::size_t lines = common_multiple(element, std::size_t{64});
  return lines <= 4096 ? lines : element;
}

/// The result points to `reduction`.
template <class Reduction>
Reducer make_reducer(const Reduction& reduction,
                     [[maybe_unused]] VectorLevel level = best_vector_level()) {
  constexpr std::size_t granule = granule_of(sizeof(typename Reduction::Value));
  Reducer reducer{&reduce_baseline<Reduction>, &reduction, granule,
                  granule == 64 && !is_functor_reduction<Reduction>};
#if defined(__x86_64__)
  if (level == VectorLevel::avx2) reducer.run = &reduce_avx2<Reduction>;
  if (level == VectorLevel::avx512) reducer.run = &reduce_avx512<Reduction>;
#endif
  return reducer;
}

}  // namespace ccl::inline v1::detail
