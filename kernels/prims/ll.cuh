#pragma once

#include "pack.cuh"
#include "step_entry.cuh"

// Moves the data of a step under the LL protocol. Each function returns false if a wait was
// aborted.
namespace ccl::inline v1::detail::kernels {

/// Reads and writes 0, 4 or 8 bytes of a user's buffer, at a multiple of 4.
struct ByHalves {
  CCL_DEVICE static Word load(std::uintptr_t address, std::uint32_t bytes) {
    const auto* const halves = global<std::uint32_t>(reinterpret_cast<std::byte*>(address));
    return (bytes != 0 ? halves[0] : 0) | Word{bytes == 8 ? halves[1] : 0} << 32;
  }

  CCL_DEVICE static void store(std::uintptr_t address, std::uint32_t bytes, Word word) {
    auto* const halves = global<std::uint32_t>(reinterpret_cast<std::byte*>(address));
    if (bytes != 0) halves[0] = static_cast<std::uint32_t>(word);
    if (bytes == 8) halves[1] = static_cast<std::uint32_t>(word >> 32);
  }
};

/// Reads and writes up to 8 bytes anywhere. Loops keep the code short; calls would spill registers.
struct ByBytes {
  CCL_DEVICE static Word load(std::uintptr_t address, std::uint32_t bytes) {
    const auto* const at = global<std::uint8_t>(reinterpret_cast<std::byte*>(address));
    Word word = 0;
#pragma unroll 1
    for (std::uint32_t i = 0; i < bytes; ++i) word |= Word{at[i]} << 8 * i;
    return word;
  }

  CCL_DEVICE static void store(std::uintptr_t address, std::uint32_t bytes, Word word) {
    auto* const at = global<std::uint8_t>(reinterpret_cast<std::byte*>(address));
#pragma unroll 1
    for (std::uint32_t i = 0; i < bytes; ++i) at[i] = static_cast<std::uint8_t>(word >> 8 * i);
  }
};

/// Loads word `index` of a user's buffer of `bytes`. Bytes past the end are 0.
CCL_DEVICE Word load_word(const std::byte* buffer, std::uint32_t index, std::uint32_t bytes) {
  const std::uint32_t offset = index * sizeof(Word);
  const std::uint32_t count = min(bytes - offset, 8U);
  const auto at = reinterpret_cast<std::uintptr_t>(buffer + offset);
  if (count == 8 && at % 8 == 0) return *global<const Word>(buffer + offset);
  return (at | count) % 4 == 0 ? ByHalves::load(at, count) : ByBytes::load(at, count);
}

CCL_DEVICE void store_word(const Endpoint& to, std::uint32_t index, std::uint32_t bytes,
                           Word word) {
  if (to.flag != 0) return store_line(to.address, index, word, to.flag);
  const std::uint32_t offset = index * sizeof(Word);
  const std::uint32_t count = min(bytes - offset, 8U);
  const auto at = reinterpret_cast<std::uintptr_t>(to.address + offset);
  if (count != 8 || at % 8 != 0) return ByBytes::store(at, count, word);
  *global<Word>(to.address + offset) = word;
}

/// One of several words that are fetched together.
struct Fetch {
  /// It is null if there is no such word.
  const Endpoint* from;
  std::uint32_t index;
};

/// Loads the words that `fetch(i)` names, all at once, and again until all have arrived.
template <int Count, class FetchOf>
CCL_DEVICE bool load_words(const WaitContext& context, std::uint32_t bytes, const FetchOf& fetch,
                           Word (&words)[Count]) {
  for (WaitPolicy wait;;) {
    Line lines[Count]{};
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const Endpoint* const from = fetch(i).from;
      const std::uint32_t index = fetch(i).index;
      if (from == nullptr) continue;
      lines[i] = from->flag != 0 ? load_line(from->address, index)
                                 : Line{load_word(from->address, index, bytes), 0};
    }
    int awaited = -1;
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const Endpoint* const from = fetch(i).from;
      const bool flagged = from != nullptr && from->flag != 0;
      if (flagged && !lines[i].has(from->flag)) awaited = from->rank;
      words[i] = flagged ? lines[i].word() : lines[i].low;
    }
    if (awaited < 0) return true;
    if (wait.should_abort(context, awaited)) return false;
  }
}

/// The warps that serve one of several copies. With fewer warps than copies, each serves several.
struct WarpGroup {
  CCL_DEVICE explicit WarpGroup(int copies) {
    warps = static_cast<int>(blockDim.x / warp_size);
    first_copy = copies == 1 ? 0 : warp() % copies;
    thread = copies == 1 ? threadIdx.x : warp() / copies * warp_size + lane();
    threads = copies == 1 ? blockDim.x : (warps - first_copy + copies - 1) / copies * warp_size;
  }

  int warps;
  int first_copy;
  std::uint32_t thread;
  std::uint32_t threads;
};

__device__ __noinline__ inline bool copy_ll(const StepEntry* entries, int copies, int fanout,
                                            const WaitContext& context) {
  constexpr int in_flight = 4;
  const WarpGroup group{copies};
  for (int copy = group.first_copy; copy < copies; copy += group.warps) {
    const Endpoint& from = entries[copy].source;
    const auto bytes = static_cast<std::uint32_t>(from.bytes);
    const std::uint32_t words = divide_up<std::uint32_t>(bytes, sizeof(Word));
    for (std::uint32_t first = group.thread; first < words; first += in_flight * group.threads) {
      const auto fetch = [&](int i) {
        const std::uint32_t index = first + i * group.threads;
        return Fetch{index < words ? &from : nullptr, index};
      };
      Word loaded[in_flight];
      if (!load_words(context, bytes, fetch, loaded)) return false;
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        const std::uint32_t index = first + i * group.threads;
        if (index >= words) break;
#pragma unroll 1
        for (int to = 0; to < fanout; ++to) {
          store_word(entries[copy + to].destination, index, bytes, loaded[i]);
        }
      }
    }
  }
  return true;
}

template <class Reduction>
__device__ __noinline__ bool reduce_ll(const Reduction reduction, const StepEntry* entries,
                                       int operands, int fanout, bool finish,
                                       const WaitContext& context) {
  using Totals = Pack<Reduction, Word>;
  constexpr int in_flight = max(4 / Totals::units, 1);
  const auto bytes = static_cast<std::uint32_t>(entries[0].source.bytes);
  const std::uint32_t words = divide_up<std::uint32_t>(bytes, sizeof(Word));

  for (std::uint32_t pack = threadIdx.x; pack * Totals::bytes < bytes; pack += blockDim.x) {
    const std::uint32_t first = pack * Totals::units;
    const auto valid =
        static_cast<int>((bytes - pack * Totals::bytes) / sizeof(typename Reduction::Value));
    Totals totals;
#pragma unroll 1
    for (int base = 0; base < operands; base += in_flight) {
      const auto fetch = [&](int i) {
        const int operand = base + i / Totals::units;
        const std::uint32_t index = first + i % Totals::units;
        return Fetch{operand < operands && index < words ? &entries[operand].source : nullptr,
                     index};
      };
      Word loaded[in_flight * Totals::units];
      if (!load_words(context, bytes, fetch, loaded)) return false;
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        if (base + i >= operands) break;
        typename Totals::Bits bits;
#pragma unroll
        for (int w = 0; w < Totals::units; ++w) bits.unit[w] = loaded[i * Totals::units + w];
        totals.add(reduction, bits, entries[base + i].source.weight, base + i == 0, valid);
      }
    }
    const auto result = totals.result(reduction, finish);
#pragma unroll 1
    for (int to = 0; to < fanout; ++to) {
#pragma unroll
      for (int w = 0; w < Totals::units; ++w) {
        if (w > 0 && first + w >= words) break;
        store_word(entries[to].destination, first + w, bytes, result.unit[w]);
      }
    }
  }
  return true;
}

template <class Reduction>
CCL_DEVICE bool move_ll(const Reduction& reduction, const Move& move, const WaitContext& context) {
  if (move.sources == 0) return true;
  if constexpr (Reduces<Reduction>) {
    if (move.reduces)
      return reduce_ll(reduction, move.entries, move.sources, move.destinations, move.finish,
                       context);
  }
  return copy_ll(move.entries, move.sources, move.fanout(), context);
}

}  // namespace ccl::inline v1::detail::kernels
