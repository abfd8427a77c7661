#pragma once

#include <array>
#include <cstring>

#include "../../ops.hpp"
#include "../util/host_device.hpp"

namespace ccl::inline v1::detail {

/// These values are sent between ranks, so new ones must be appended.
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
  gather_v,
  scatter_v,
  scan,
  exclusive_scan,
  all_reduce_rms_norm,
};

/// Returns the collective whose algorithms serve this one.
constexpr Collective base_collective(Collective collective) {
  if (collective == Collective::barrier) return Collective::all_reduce;
  if (collective == Collective::all_gather_v) return Collective::all_gather;
  if (collective == Collective::reduce_scatter_v) return Collective::reduce_scatter;
  return collective == Collective::all_to_all_v ? Collective::all_to_all : collective;
}

constexpr bool has_part_per_rank(Collective collective) {
  return collective == Collective::all_gather || collective == Collective::reduce_scatter ||
         collective == Collective::all_to_all || collective == Collective::gather ||
         collective == Collective::scatter;
}

/// Returns whether only the two ranks of a pair know how much they send each other.
CCL_HOST_DEVICE constexpr bool has_per_peer_counts(Collective collective) {
  return collective == Collective::all_to_all_v || collective == Collective::gather_v ||
         collective == Collective::scatter_v;
}

constexpr bool is_scan(Collective collective) {
  return collective == Collective::scan || collective == Collective::exclusive_scan;
}

/// The bits of a signature's `flags`.
struct CallFlag {
  /// The op was wrapped in `ccl::reproducible`.
  static constexpr std::uint8_t reproducible = 1;
  /// The call, or else CCL_REPRODUCIBLE, asks for the pairwise order.
  static constexpr std::uint8_t pairwise = 2;
  /// The signature describes the input, and the output is `float`.
  static constexpr std::uint8_t widens = 4;
  /// The counts of an all_to_all_v are in device memory.
  static constexpr std::uint8_t device_counts = 8;
};

constexpr bool is_integer(ElementKind element) {
  return element != ElementKind::other && element < ElementKind::ieee_float;
}

/// Returns whether a reduction's result is the same however its operands are grouped.
constexpr bool is_associative(ElementKind element, OpCode op) {
  if (op == OpCode::functor) return false;
  return op == OpCode::min || op == OpCode::max || is_integer(element);
}

/// Returns whether `ccl::reproducible` gives such a reduction kernels that fold pairwise in one
/// step.
constexpr bool has_pairwise_kernels(ElementKind element, OpCode op, std::size_t element_size) {
  return !is_associative(element, op) && sizeof(std::uint64_t) % element_size == 0;
}

/// What all ranks must agree on in a call. It is sent with every message of that call.
struct Signature {
  /// The elements in one rank's part if the parts are equal, and otherwise in the whole buffer.
  /// Its top byte is always 0, and a proxy uses that.
  std::uint64_t count = 0;
  /// The call's number, from 1. Host and device calls are counted apart. A transfer has its tag.
  std::uint32_t sequence = 0;
  /// If all ranks pass the same list of counts, this is instead a negative digest of that list.
  std::int16_t root = -1;
  /// A digest of the user's own element type and functor, of the counts and of a scan's `init`, or
  /// 0 if there are none.
  std::uint16_t digest = 0;
  std::uint32_t element_size = 0;
  ElementKind element = ElementKind::other;
  OpCode op = OpCode::none;
  Collective collective = Collective::all_reduce;
  std::uint8_t flags = 0;

  [[nodiscard]] CCL_HOST_DEVICE constexpr bool has(std::uint8_t flag) const {
    return (flags & flag) != 0;
  }

  /// Returns how many times larger an element of the output is than one of the input.
  [[nodiscard]] constexpr std::uint32_t growth() const {
    return has(CallFlag::widens) ? (element_size == 1 ? 4 : 2) : 1;
  }

  [[nodiscard]] std::uint64_t bytes() const { return count * element_size; }

  [[nodiscard]] int tag() const { return static_cast<int>(sequence); }
  /// A probe is a receive whose elements have no size.
  [[nodiscard]] bool is_probe() const { return element_size == 0; }

  /// Returns one of the three words. A wider load would stall after `number`.
  [[nodiscard]] std::uint64_t word(std::size_t index) const {
    std::uint64_t value = 0;
    std::memcpy(&value, reinterpret_cast<const std::byte*>(this) + index * sizeof value,
                sizeof value);
    return value;
  }

  /// Sets `sequence` by storing its whole word. A signature is read in words at once, and a load
  /// that spans a narrower store stalls.
  void number(std::uint32_t call) {
    const std::uint64_t value =
        call | std::uint64_t{static_cast<std::uint16_t>(root)} << 32 | std::uint64_t{digest} << 48;
    std::memcpy(reinterpret_cast<std::byte*>(this) + offsetof(Signature, sequence), &value,
                sizeof value);
  }
};
static_assert(sizeof(Signature) == 24 && std::has_unique_object_representations_v<Signature>);

/// The part of an all_reduce_rms_norm's signature that other calls do not have. It takes the place
/// of the count, the root and the digest.
struct NormShape {
  /// Both fit the 56 bits of a count that a proxy carries.
  static constexpr int length_bits = 29;
  static constexpr int row_bits = 27;

  std::uint32_t rows;
  std::uint32_t length;
  /// The sign bit is clear, so the root is negative, as in any call that has none.
  std::uint32_t epsilon_bits;

  void store_in(Signature& call) const {
    call.count = std::uint64_t{rows} << length_bits | length;
    call.root = static_cast<std::int16_t>(~epsilon_bits >> 16);
    call.digest = static_cast<std::uint16_t>(epsilon_bits);
  }

  static NormShape of(const Signature& call) {
    return {static_cast<std::uint32_t>(call.count >> length_bits),
            static_cast<std::uint32_t>(call.count % (1U << length_bits)),
            static_cast<std::uint32_t>(~call.root) << 16 | call.digest};
  }
};

/// Returns the name that a profiler shows, such as "ccl all_reduce".
inline const char* range_name_of(Collective collective) {
  static constexpr std::array names{"ccl all_reduce",     "ccl reduce",
                                    "ccl broadcast",      "ccl all_gather",
                                    "ccl reduce_scatter", "ccl all_to_all",
                                    "ccl gather",         "ccl scatter",
                                    "ccl all_gather_v",   "ccl reduce_scatter_v",
                                    "ccl all_to_all_v",   "ccl barrier",
                                    "ccl send/recv",      "ccl gather_v",
                                    "ccl scatter_v",      "ccl scan",
                                    "ccl exclusive_scan", "ccl all_reduce_rms_norm"};
  const auto index = static_cast<std::size_t>(collective);
  return index < names.size() ? names[index] : "ccl unknown";
}

inline const char* name_of(Collective collective) { return range_name_of(collective) + 4; }

/// Compares all but the calls' numbers. Per-peer counts may differ between the ranks.
CCL_HOST_DEVICE constexpr bool is_same_call(const Signature& a, const Signature& b) {
  return a.collective == b.collective && a.root == b.root && a.digest == b.digest && a.op == b.op &&
         a.element == b.element && a.element_size == b.element_size && a.flags == b.flags &&
         (a.count == b.count || has_per_peer_counts(a.collective));
}

}  // namespace ccl::inline v1::detail
