#pragma once

#include "../util/text.hpp"
#include "call.hpp"

// Calls and algorithms as text, for errors and logs.
namespace ccl::inline v1::detail {

template <class Code, std::size_t Size>
std::string_view name_of(Code code, const std::array<std::string_view, Size>& names) {
  const auto index = static_cast<std::size_t>(code);
  return index < Size ? names[index] : "unknown";
}

inline std::string element_name(const Signature& call) {
  const std::uint64_t bits = std::uint64_t{call.element_size} * 8;
  switch (call.element) {
    case ElementKind::boolean:
      return "bool";
    case ElementKind::signed_integer:
      return text("int{}", bits);
    case ElementKind::unsigned_integer:
      return text("uint{}", bits);
    case ElementKind::ieee_float:
      return text("float{}", bits);
    case ElementKind::brain_float:
      return "bfloat16";
    case ElementKind::complex_float:
      return text("complex{}", bits);
    case ElementKind::float8_e4m3:
      return "float8_e4m3";
    case ElementKind::float8_e5m2:
      return "float8_e5m2";
    case ElementKind::growth:
    case ElementKind::other:
      break;
  }
  return text("{}-byte type", call.element_size);
}

/// Returns a text such as "all_reduce(1024 x float32, sum)".
inline std::string describe(const Signature& call) {
  constexpr auto ops = std::to_array<std::string_view>(
      {"", "a functor", "sum", "prod", "min", "max", "avg", "bit_and", "bit_or", "bit_xor",
       "logical_and", "logical_or", "scaled_sum"});
  if (call.collective == Collective::barrier) return "barrier()";
  if (call.collective == Collective::all_reduce_rms_norm) {
    const NormShape shape = NormShape::of(call);
    return text("all_reduce_rms_norm({} x {} x {}, epsilon {})", shape.rows, shape.length,
                element_name(call), same_bits<float>(shape.epsilon_bits));
  }
  if (call.element == ElementKind::growth)
    return call.collective == Collective::all_reduce ? "waiting()" : "grow()";
  if (call.has(CallFlag::device_counts) && call.count == 0)
    return text("{}({}, counts on the device)", name_of(call.collective), element_name(call));
  std::string out = text("{}({} x {}", name_of(call.collective), call.count, element_name(call));
  if (call.has(CallFlag::widens)) out += " to float32";
  if (call.op != OpCode::none) out += text(", {}", name_of(call.op, ops));
  if (call.has(CallFlag::reproducible))
    out += call.has(CallFlag::pairwise) ? " in pairwise order" : " in rank order";
  if (call.root >= 0) out += text(", root {}", call.root);
  const bool has_own_types = call.element == ElementKind::other || call.op == OpCode::functor;
  if (call.collective == Collective::exclusive_scan) {
    out += text("{} with digest {}", has_own_types ? ", init and types" : ", init", call.digest);
  } else if (call.root < -1) {
    out += text("{} with digest {}", has_own_types ? ", counts and types" : ", counts",
                (-2 - call.root) << 16 | call.digest);
  } else if (call.digest != 0) {
    out += text(", types with digest {}", call.digest);
  }
  return out + ")";
}

inline std::string algorithm_name(AlgorithmId id) {
  return text("{}{}", info_of(id).name, info_of(id).variant);
}

[[gnu::cold]] inline std::string describe(const Call& call, AlgorithmId id) {
  const std::string name = describe(call.signature);
  if (call.is_transfer()) return text("{} {} rank {}", name, call.sends ? "to" : "from", call.peer);
  return text("{} by {}", name, algorithm_name(id));
}

}  // namespace ccl::inline v1::detail
