#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <utility>

#include "worker_pool.hpp"

namespace ccl::inline v1::detail {

inline constexpr std::size_t cache_line = 64;

/// Copies through the caches. For long runs memcpy uses `rep movsb`, which is 17 times slower on
/// some AMD cores if the target lies just past the source within a page, as consecutive allocations
/// do. In that case this copies in short runs.
inline void copy_cached(std::byte* to, const std::byte* from, std::size_t bytes) {
  constexpr std::size_t short_run = 2048;
  const std::uintptr_t distance =
      (reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from)) % 4096;
  // The barrier keeps the compiler from emitting `rep movsb` itself.
  for (std::size_t run = short_run; bytes > short_run && distance != 0 && distance < cache_line;
       bytes -= run) {
    asm("" : "+r"(run));
    std::memcpy(std::exchange(to, to + run), std::exchange(from, from + run), run);
  }
  std::memcpy(to, from, bytes);
}

#if defined(__x86_64__)
template <bool Streaming>
[[gnu::always_inline]] inline void copy_16_bytes(std::byte* to, const std::byte* from) {
  using Vector = long long __attribute__((vector_size(16), may_alias));
  auto* const target = reinterpret_cast<Vector*>(to);
  Vector value;
  std::memcpy(&value, from, sizeof value);
  // NOLINTNEXTLINE(bugprone-branch-clone): the check does not compare the instructions.
  if constexpr (Streaming) {
    asm volatile("movntdq %1, %0" : "=m"(*target) : "x"(value));
  } else {
    asm volatile("movdqa %1, %0" : "=m"(*target) : "x"(value));
  }
}

/// `to` must be aligned to a cache line. nvcc and GCC share no pragma to unroll a loop.
template <bool Streaming>
[[gnu::always_inline]] inline void copy_line(std::byte* to, const std::byte* from) {
  copy_16_bytes<Streaming>(to, from);
  copy_16_bytes<Streaming>(to + 16, from + 16);
  copy_16_bytes<Streaming>(to + 32, from + 32);
  copy_16_bytes<Streaming>(to + 48, from + 48);
}

inline constexpr std::size_t interleaved_parts = 4;

/// One store for each line lets more lines be on their way at once.
template <bool Streaming>
__attribute__((target("avx512f"))) void copy_parts_avx512(std::byte* to, const std::byte* from,
                                                          std::size_t part_bytes) {
  using Vector = long long __attribute__((vector_size(64), may_alias));
  for (std::size_t line = 0; line < part_bytes; line += cache_line) {
    for (std::size_t at = line; at < interleaved_parts * part_bytes; at += part_bytes) {
      auto* const target = reinterpret_cast<Vector*>(to + at);
      Vector value;
      std::memcpy(&value, from + at, sizeof value);
      if constexpr (Streaming) {
        asm volatile("vmovntdq %1, %0" : "=m"(*target) : "v"(value));
      } else {
        *target = value;
      }
    }
  }
}

template <bool Streaming>
void copy_parts(std::byte* to, const std::byte* from, std::size_t part_bytes) {
  if (__builtin_cpu_supports("avx512f")) return copy_parts_avx512<Streaming>(to, from, part_bytes);
  for (std::size_t line = 0; line < part_bytes; line += cache_line) {
    for (std::size_t at = line; at < interleaved_parts * part_bytes; at += part_bytes)
      copy_line<Streaming>(to + at, from + at);
  }
}
#endif

/// Copies four parts of the buffer side by side, since a core prefetches only so far ahead in each.
/// `Streaming` uses non-temporal stores where the CPU has them, which avoids reading the target.
template <bool Streaming>
void copy_interleaved(std::byte* to, const std::byte* from, std::size_t bytes) {
#if defined(__x86_64__)
  constexpr std::size_t parts = interleaved_parts;
  const std::size_t head = min(-reinterpret_cast<std::uintptr_t>(to) % cache_line, bytes);
  const std::size_t part_bytes = (bytes - head) / (parts * cache_line) * cache_line;
  std::memcpy(to, from, head);
  copy_parts<Streaming>(to + head, from + head, part_bytes);
  std::size_t done = head + parts * part_bytes;
  for (; bytes - done >= cache_line; done += cache_line)
    copy_line<Streaming>(to + done, from + done);
  std::memcpy(to + done, from + done, bytes - done);
  // Without the fence, even a release store is not ordered after non-temporal stores.
  if constexpr (Streaming) asm volatile("sfence" ::: "memory");
#else
  copy_cached(to, from, bytes);
#endif
}

/// Copies from or to memory that is in no cache of this core.
inline void copy_uncached(std::byte* to, const std::byte* from, std::size_t bytes) {
  constexpr std::size_t min_interleaved = 16 << 10;
  if (bytes < min_interleaved) return copy_cached(to, from, bytes);
  copy_interleaved<false>(to, from, bytes);
}

using CopyFunction = void (*)(std::byte* to, const std::byte* from, std::size_t bytes);

/// Shares a copy with the workers, if there are any and it is long enough.
inline void copy_with(WorkerPool* workers, CopyFunction copy, std::byte* to, const std::byte* from,
                      std::size_t bytes) {
  if (workers == nullptr || !workers->splits(bytes)) return copy(to, from, bytes);
  workers->run(bytes, [=](std::size_t begin, std::size_t end) {
    copy(to + begin, from + begin, end - begin);
  });
}

/// Prefetches cache lines that this core will soon write.
inline void prefetch_for_writing(const void* lines, std::size_t bytes) {
  for (std::size_t offset = 0; offset < bytes; offset += cache_line) {
    const std::byte* const line = static_cast<const std::byte*>(lines) + offset;
#if defined(__x86_64__)
    asm volatile("prefetchw (%0)" : : "r"(line));
#else
    __builtin_prefetch(line, 1);
#endif
  }
}

/// Moves cache lines that were just written to the shared cache, where another core finds them
/// sooner. CPUs without the instruction execute it as a no-op.
inline void demote_lines([[maybe_unused]] const void* lines, [[maybe_unused]] std::size_t bytes) {
#if defined(__x86_64__)
  for (std::size_t offset = 0; offset < bytes; offset += cache_line)
    asm volatile("cldemote (%0)" : : "r"(static_cast<const std::byte*>(lines) + offset) : "memory");
#endif
}

/// Returns how much of the last-level cache a job can count on, or a guess.
inline std::uint64_t cache_bytes() {
#if defined(_SC_LEVEL3_CACHE_SIZE)
  // A larger cache serves so many cores that a few ranks were measured to get only this much.
  constexpr long max_share = 96 << 20;
  if (const long bytes = ::sysconf(_SC_LEVEL3_CACHE_SIZE); bytes > 0)
    return static_cast<std::uint64_t>(min(bytes, max_share));
#endif
  return 32 << 20;
}

/// Decides whether copies use non-temporal (streaming) stores. These are several times faster on
/// some CPUs and between some cores, and slower elsewhere. A virtual machine hides which is the
/// case, and threads migrate, so the policy keeps measuring both ways.
class StreamingPolicy {
 public:
  enum class Mode { usual, timed, trial };

  /// The policy streams while that is `margin` times as fast as a cached copy.
  explicit StreamingPolicy(double margin) : margin_{margin} {}

  [[nodiscard]] bool streams() const { return votes_ > 1; }

  /// Says how to make the next copy. Each timed copy is followed by a trial of the other way.
  Mode next_mode() {
    if (--countdown_ > 1) return Mode::usual;
    return countdown_ == 1 ? Mode::timed : Mode::trial;
  }

  /// `cost` is the time per byte.
  void record(Mode mode, double cost) {
    if (mode == Mode::timed) {
      usual_cost_ = cost;
      return;
    }
    const bool streamed = streams();
    const bool should_stream =
        streamed ? cost > margin_ * usual_cost_ : usual_cost_ > margin_ * cost;
    // One copy may have been interrupted, so it takes two votes to change over.
    votes_ = should_stream ? min(votes_ + 1, 3) : max(votes_ - 1, 0);
    const int max_interval = streamed ? max_streaming_interval : max_cached_interval;
    interval_ = should_stream == streamed ? min(2 * interval_, max_interval) : min_interval;
    countdown_ = interval_;
  }

 private:
  static constexpr int min_interval = 4;
  static constexpr int max_cached_interval = 64;
  /// Where streaming pays, a trial can cost as much as ten copies.
  static constexpr int max_streaming_interval = 512;

  double margin_;
  int votes_ = 0;
  int interval_ = min_interval;
  /// The first copies are not timed, since they take page faults.
  int countdown_ = 16;
  double usual_cost_ = 0;
};

/// Makes a series of long copies, through the caches or past them, whichever proves faster.
class TimedCopier {
 public:
  /// Copies into memory that another core reads. Streaming must win by a wide margin, since it also
  /// costs the reader cache misses.
  static TimedCopier to_peer() { return {&copy_cached, 3}; }
  /// Copies into a buffer that no cache can hold.
  static TimedCopier to_memory() { return {&copy_uncached, 1}; }

  [[nodiscard]] bool streams() const { return policy_.streams(); }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes, WorkerPool* workers) {
    const Mode mode = policy_.next_mode();
    const Clock::time_point start = mode == Mode::usual ? Clock::time_point{} : Clock::now();
    const bool streaming = policy_.streams() != (mode == Mode::trial);
    copy_with(workers, streaming ? &copy_interleaved<true> : cached_copy_, to, from, bytes);
    if (mode == Mode::usual) return;
    policy_.record(
        mode, static_cast<double>((Clock::now() - start).count()) / static_cast<double>(bytes));
  }

 private:
  using Mode = StreamingPolicy::Mode;

  TimedCopier(CopyFunction cached_copy, double margin)
      : cached_copy_{cached_copy}, policy_{margin} {}

  CopyFunction cached_copy_;
  StreamingPolicy policy_;
};

}  // namespace ccl::inline v1::detail
