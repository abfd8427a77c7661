#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "../../ops.hpp"
#include "../util/host_device.hpp"

namespace ccl::inline v1::detail {

/// Sent between ranks: values are only ever appended.
enum class Collective : std::uint8_t {
  all_reduce,
  reduce,
  broadcast,
  all_gather,
  reduce_scatter,
  all_to_all,
  gather,
  scatter,
  all_gather_v,
  reduce_scatter_v,
  all_to_all_v,
  barrier,
  transfer,
};

/// Returns the collective whose algorithms serve this one.
constexpr Collective base_collective(Collective collective) {
  if (collective == Collective::barrier) return Collective::all_reduce;
  if (collective == Collective::all_gather_v) return Collective::all_gather;
  if (collective == Collective::reduce_scatter_v) return Collective::reduce_scatter;
  return collective == Collective::all_to_all_v ? Collective::all_to_all : collective;
}

/// What all ranks must agree on in a call. It rides in every message of that call.
struct Signature {
  /// Of one rank's part where the parts are equal, else of the whole.
  std::uint64_t count = 0;
  /// Counts a communicator's calls from 1, host and device apart. Transfers have 0.
  std::uint32_t sequence = 0;
  /// In a call whose ranks all pass the same list of counts, a negative digest of that list.
  std::int16_t root = -1;
  /// Of the user's own element type and functor, and more of the counts'. 0 if there are none.
  std::uint16_t digest = 0;
  std::uint32_t element_size = 0;
  ElementKind element = ElementKind::other;
  OpCode op = OpCode::none;
  Collective collective = Collective::all_reduce;
  std::uint8_t unused = 0;

  [[nodiscard]] std::uint64_t bytes() const { return count * element_size; }

  /// Sets `sequence` by storing its whole word. A signature is read in words at once, and a load
  /// that spans a narrower store stalls.
  void number(std::uint32_t call) {
    const std::uint64_t word =
        call | std::uint64_t{static_cast<std::uint16_t>(root)} << 32 | std::uint64_t{digest} << 48;
    std::memcpy(reinterpret_cast<std::byte*>(this) + offsetof(Signature, sequence), &word,
                sizeof word);
  }
};
static_assert(sizeof(Signature) == 24 && std::has_unique_object_representations_v<Signature>);

/// As a profiler shows it: "ccl all_reduce".
inline const char* range_name_of(Collective collective) {
  static constexpr std::array names{
      "ccl all_reduce",     "ccl reduce",           "ccl broadcast",    "ccl all_gather",
      "ccl reduce_scatter", "ccl all_to_all",       "ccl gather",       "ccl scatter",
      "ccl all_gather_v",   "ccl reduce_scatter_v", "ccl all_to_all_v", "ccl barrier",
      "ccl send/recv"};
  const auto index = static_cast<std::size_t>(collective);
  return index < names.size() ? names[index] : "ccl unknown";
}

inline const char* name_of(Collective collective) { return range_name_of(collective) + 4; }

/// Whether two ranks make the same call, whatever its number. In all_to_all_v their counts differ.
CCL_HOST_DEVICE constexpr bool is_same_call(const Signature& a, const Signature& b) {
  return a.collective == b.collective && a.root == b.root && a.digest == b.digest && a.op == b.op &&
         a.element == b.element && a.element_size == b.element_size &&
         (a.count == b.count || a.collective == Collective::all_to_all_v);
}

}  // namespace ccl::inline v1::detail
