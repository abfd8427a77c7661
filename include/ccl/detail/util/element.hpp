#pragma once

#include <array>
#include <cfloat>
#include <concepts>
#include <type_traits>
#include <utility>

#include "../../float16.hpp"
#include "../../float8.hpp"

namespace ccl::inline v1::detail {

/// These values are sent between ranks, so new ones must be appended.
enum class ElementKind : std::uint8_t {
  other,
  boolean,
  signed_integer,
  unsigned_integer,
  ieee_float,
  brain_float,
  complex_float,
  float8_e4m3,
  float8_e5m2,
  growth,  ///< What `waiting` and `grow` send. No type has it, so they match no other call.
};

/// The traits of an element type for the built-in ops. `Stored` has the same bits and replaces the
/// type in the reduction code, so that aliases such as `long` and `long long` share one
/// instantiation. `Wide` is the type of the accumulator.
template <class T>
struct Element {
  static constexpr ElementKind kind = ElementKind::other;
};

template <>
struct Element<bool> {
  static constexpr ElementKind kind = ElementKind::boolean;
  using Stored = bool;
  using Wide = bool;
};

template <std::size_t Size>
using UnsignedOfSize =
    std::conditional_t<Size <= 2, std::conditional_t<Size == 1, std::uint8_t, std::uint16_t>,
                       std::conditional_t<Size == 4, std::uint32_t, std::uint64_t>>;

template <std::integral T>
  requires(sizeof(T) <= 8)
struct Element<T> {
  static constexpr ElementKind kind =
      std::is_signed_v<T> ? ElementKind::signed_integer : ElementKind::unsigned_integer;
  using Stored =
      std::conditional_t<std::is_signed_v<T>, std::make_signed_t<UnsignedOfSize<sizeof(T)>>,
                         UnsignedOfSize<sizeof(T)>>;
  using Wide = Stored;
};

template <ElementKind Kind, class StoredType, class WideType>
struct FloatElement {
  static constexpr ElementKind kind = Kind;
  using Stored = StoredType;
  using Wide = WideType;
};

template <>
struct Element<float> : FloatElement<ElementKind::ieee_float, float, float> {
  static constexpr float largest = FLT_MAX;
};

template <>
struct Element<double> : FloatElement<ElementKind::ieee_float, double, double> {
  static constexpr double largest = DBL_MAX;
};

template <>
struct Element<float16> : FloatElement<ElementKind::ieee_float, float16, float> {
  static constexpr float largest = 65504.0F;
};

template <>
struct Element<bfloat16> : FloatElement<ElementKind::brain_float, bfloat16, float> {
  static constexpr float largest = 0x1.fep127F;
};

template <>
struct Element<float8_e4m3> : FloatElement<ElementKind::float8_e4m3, float8_e4m3, float> {
  static constexpr float largest = 448.0F;
};

template <>
struct Element<float8_e5m2> : FloatElement<ElementKind::float8_e5m2, float8_e5m2, float> {
  static constexpr float largest = 57344.0F;
};

/// Replaces std::complex, whose operators do not run on a device.
template <class Real>
struct Complex {
  using value_type = Real;
  Real re;
  Real im;
};

/// Recognises std::complex by its members, so that users need not compile <complex> and its
/// streams.
template <class T>
concept StandardComplex =
    (std::same_as<typename T::value_type, float> || std::same_as<typename T::value_type, double>) &&
    sizeof(T) == 2 * sizeof(typename T::value_type) && requires(T value) {
      { value.real() } -> std::same_as<typename T::value_type>;
      { value.imag() } -> std::same_as<typename T::value_type>;
    };

template <StandardComplex T>
struct Element<T> : Element<Complex<typename T::value_type>> {};

template <class Real>
struct Element<Complex<Real>>
    : FloatElement<ElementKind::complex_float, Complex<Real>, Complex<Real>> {};

template <class T>
concept BooleanElement = Element<T>::kind == ElementKind::boolean;

template <class T>
concept IntegerElement = Element<T>::kind == ElementKind::signed_integer ||
                         Element<T>::kind == ElementKind::unsigned_integer;

template <class T>
concept ComplexElement = Element<T>::kind == ElementKind::complex_float;

template <class T>
concept RealElement = requires { Element<T>::largest; };

template <class T>
concept NumberElement = IntegerElement<T> || RealElement<T> || ComplexElement<T>;

template <class T>
inline constexpr bool is_pair = false;
template <class First, class Second>
inline constexpr bool is_pair<std::pair<First, Second>> = true;

template <class T>
inline constexpr bool is_std_array = false;
template <class T, std::size_t Size>
inline constexpr bool is_std_array<std::array<T, Size>> = true;

/// Whether copying the bytes of a `T` copies its value. A pair is not trivially copyable only
/// because its assignment has to allow for references.
template <class T>
inline constexpr bool is_plain = std::is_trivially_copyable_v<T>;
template <class First, class Second>
inline constexpr bool is_plain<std::pair<First, Second>> =
    is_plain<std::remove_cv_t<First>> && is_plain<std::remove_cv_t<Second>>;
template <class T, std::size_t Size>
inline constexpr bool is_plain<std::array<T, Size>> = is_plain<T>;

}  // namespace ccl::inline v1::detail
