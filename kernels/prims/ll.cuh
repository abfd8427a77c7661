#pragma once

#include "channel.cuh"
#include "pack.cuh"

// The data of a step under the eager protocol. Each function returns false if a wait was given up.
namespace ccl::inline v1::detail::kernels {

/// Word `index` of a user's buffer of `bytes`, which may be misaligned. Bytes past the end are 0.
__device__ __forceinline__ Word load_word(const std::byte* buffer, std::uint32_t index,
                                          std::uint32_t bytes) {
  const std::uint32_t offset = index * sizeof(Word);
  const std::byte* const at = buffer + offset;
  const auto address = reinterpret_cast<std::uintptr_t>(at);
  if (offset + sizeof(Word) <= bytes && address % sizeof(Word) == 0) return *global<const Word>(at);
  Word word = 0;
  if ((address | bytes) % 4 == 0) {
    if (offset < bytes) word = global<const std::uint32_t>(at)[0];
    if (offset + 4 < bytes) word |= Word{global<const std::uint32_t>(at)[1]} << 32;
    return word;
  }
#pragma unroll 1
  for (std::uint32_t i = 0; i < sizeof(Word) && offset + i < bytes; ++i) {
    word |= Word{global<const std::uint8_t>(at)[i]} << 8 * i;
  }
  return word;
}

__device__ __forceinline__ void store_word(const Endpoint& to, std::uint32_t index,
                                           std::uint32_t bytes, Word word) {
  if (to.flag != 0) return store_line(to.address, index, word, to.flag);
  const std::uint32_t offset = index * sizeof(Word);
  std::byte* const at = to.address + offset;
  if (offset + sizeof(Word) <= bytes && reinterpret_cast<std::uintptr_t>(at) % sizeof(Word) == 0) {
    *global<Word>(at) = word;
    return;
  }
#pragma unroll 1
  for (std::uint32_t i = 0; i < sizeof(Word) && offset + i < bytes; ++i) {
    global<std::uint8_t>(at)[i] = static_cast<std::uint8_t>(word >> 8 * i);
  }
}

/// One of several words that are fetched together.
struct Fetch {
  /// Null if there is no such word.
  const Endpoint* from;
  std::uint32_t index;
};

/// Loads the words that `fetch(i)` names, all at once, and again until all have arrived.
template <int Count, class FetchOf>
__device__ __forceinline__ bool load_words(const Task& task, std::uint32_t bytes,
                                           const FetchOf& fetch, Word (&words)[Count]) {
  for (WaitPolicy wait_policy;;) {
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
    if (wait_policy.is_exhausted(task, awaited)) return false;
  }
}

/// Copies source r to the `fanout` destinations from r * fanout on.
__device__ __forceinline__ bool move_ll(const Workspace& shared, int routes, int fanout) {
  constexpr int in_flight = 4;
  const Team team{routes};
  for (int route = team.first_route; route < routes; route += team.warps) {
    const Endpoint& from = shared.sources[route];
    const auto bytes = static_cast<std::uint32_t>(from.bytes);
    const std::uint32_t words = divide_up<std::uint32_t>(bytes, sizeof(Word));
    for (std::uint32_t first = team.thread; first < words; first += in_flight * team.threads) {
      const auto fetch = [&](int i) {
        const std::uint32_t index = first + i * team.threads;
        return Fetch{index < words ? &from : nullptr, index};
      };
      Word loaded[in_flight];
      if (!load_words(shared.task, bytes, fetch, loaded)) return false;
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        const std::uint32_t index = first + i * team.threads;
        if (index >= words) break;
#pragma unroll 1
        for (int to = 0; to < fanout; ++to) {
          store_word(shared.destinations[route * fanout + to], index, bytes, loaded[i]);
        }
      }
    }
  }
  return true;
}

template <class Reduction>
__device__ __forceinline__ bool reduce_ll(const Workspace& shared, const Reduction& reduction,
                                          int operands, int fanout, bool finish) {
  using Totals = Pack<Reduction, Word>;
  constexpr int in_flight = max(4 / Totals::units, 1);
  const auto bytes = static_cast<std::uint32_t>(shared.sources[0].bytes);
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
        return Fetch{operand < operands && index < words ? &shared.sources[operand] : nullptr,
                     index};
      };
      Word loaded[in_flight * Totals::units];
      if (!load_words(shared.task, bytes, fetch, loaded)) return false;
#pragma unroll
      for (int i = 0; i < in_flight; ++i) {
        if (base + i >= operands) break;
        typename Totals::Bits bits;
#pragma unroll
        for (int w = 0; w < Totals::units; ++w) bits.unit[w] = loaded[i * Totals::units + w];
        totals.add(reduction, bits, shared.sources[base + i].weight, base + i == 0, valid);
      }
    }
    const auto result = totals.result(reduction, finish);
#pragma unroll 1
    for (int to = 0; to < fanout; ++to) {
#pragma unroll
      for (int w = 0; w < Totals::units; ++w) {
        if (w > 0 && first + w >= words) break;
        store_word(shared.destinations[to], first + w, bytes, result.unit[w]);
      }
    }
  }
  return true;
}

}  // namespace ccl::inline v1::detail::kernels
