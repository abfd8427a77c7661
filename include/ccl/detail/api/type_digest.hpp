#pragma once

#include <string_view>
#include <typeinfo>

#include "../os/module.hpp"
#include "typing.hpp"

// Tells the user's own element types and functors apart. Names differ between programs and between
// compilers, so digests are compared only among ranks that run the same file.
namespace ccl::inline v1::detail {

inline std::uint64_t digest_of_name(std::string_view name) {
  return siphash({}, std::as_bytes(std::span{name}));
}

template <class T>
std::uint64_t digest_of_type() {
#if defined(__cpp_rtti)
  static const std::uint64_t digest = digest_of_name(typeid(T).name());
#else
  static const std::uint64_t digest = digest_of_name(__PRETTY_FUNCTION__);
#endif
  return digest;
}

template <class T, class Op>
std::uint64_t digest_of_functor([[maybe_unused]] const Op& op) {
  if constexpr (std::is_pointer_v<Op>) {
    return Module::own().offset_of(reinterpret_cast<std::uintptr_t>(op)) * 0x9e3779b97f4a7c15U;
  } else if constexpr (requires { op.target_type().name(); }) {
    // A std::function.
    if (const auto* const plain = op.template target<T (*)(T, T)>())
      return digest_of_functor<T>(*plain);
    if (const auto* const plain = op.template target<T (*)(const T&, const T&)>())
      return digest_of_functor<T>(*plain);
    return digest_of_name(op.target_type().name());
  } else {
    return digest_of_type<Op>();
  }
}

/// Returns 0 for the built-in types and ops, which a signature names directly.
template <class T, class Op>
std::uint16_t type_digest([[maybe_unused]] const Op& op) {
  std::uint64_t digest = 0;
  if constexpr (Element<T>::kind == ElementKind::other) digest = digest_of_type<T>();
  if constexpr (op_code<Op> == OpCode::functor && !std::is_same_v<Op, NoOp>)
    digest += digest_of_functor<T>(op);
  return static_cast<std::uint16_t>(digest >> 48);
}

/// Returns 0 for a struct that may have padding, whose bytes could differ between equal values.
template <class T>
std::uint64_t digest_of_value([[maybe_unused]] const T& value) {
  std::uint64_t digest = 0;
  if constexpr (is_pair<T>) {
    digest = 3 * digest_of_value(value.first) + digest_of_value(value.second);
  } else if constexpr (is_std_array<T>) {
    for (const auto& member : value) digest = 3 * digest + digest_of_value(member);
  } else if constexpr (NumberElement<T> || std::has_unique_object_representations_v<T>) {
    digest = siphash({}, std::as_bytes(std::span{&value, 1}));
  }
  return digest;
}

}  // namespace ccl::inline v1::detail
