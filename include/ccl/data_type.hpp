#pragma once

#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>

#include "detail/util/raise.hpp"
#include "float16.hpp"
#include "float8.hpp"

namespace ccl::inline v1 {

// GCC takes an enumerator for a shadow of the type of the same name.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wshadow"

/// An element type that is known only at run time. The values are NCCL's, where it has the type.
enum class DataType {
  int8,
  uint8,
  int32,
  uint32,
  int64,
  uint64,
  float16,
  float32,
  float64,
  bfloat16,
  float8_e4m3,
  float8_e5m2,
  int16,
  uint16,
  boolean,
};

#pragma GCC diagnostic pop

/// Calls `fn(std::type_identity<T>{})` with the type that `type` names, and returns its result. A
/// value that is no enumerator is an `invalid_argument`.
template <class Body>
decltype(auto) visit(DataType type, Body&& fn) {
  switch (type) {
    case DataType::int8:
      return std::forward<Body>(fn)(std::type_identity<std::int8_t>{});
    case DataType::uint8:
      return std::forward<Body>(fn)(std::type_identity<std::uint8_t>{});
    case DataType::int16:
      return std::forward<Body>(fn)(std::type_identity<std::int16_t>{});
    case DataType::uint16:
      return std::forward<Body>(fn)(std::type_identity<std::uint16_t>{});
    case DataType::int32:
      return std::forward<Body>(fn)(std::type_identity<std::int32_t>{});
    case DataType::uint32:
      return std::forward<Body>(fn)(std::type_identity<std::uint32_t>{});
    case DataType::int64:
      return std::forward<Body>(fn)(std::type_identity<std::int64_t>{});
    case DataType::uint64:
      return std::forward<Body>(fn)(std::type_identity<std::uint64_t>{});
    case DataType::float16:
      return std::forward<Body>(fn)(std::type_identity<float16>{});
    case DataType::bfloat16:
      return std::forward<Body>(fn)(std::type_identity<bfloat16>{});
    case DataType::float32:
      return std::forward<Body>(fn)(std::type_identity<float>{});
    case DataType::float64:
      return std::forward<Body>(fn)(std::type_identity<double>{});
    case DataType::float8_e4m3:
      return std::forward<Body>(fn)(std::type_identity<float8_e4m3>{});
    case DataType::float8_e5m2:
      return std::forward<Body>(fn)(std::type_identity<float8_e5m2>{});
    case DataType::boolean:
      return std::forward<Body>(fn)(std::type_identity<bool>{});
  }
  // The front end leaves out fmt, which every file of a program would have to parse.
  detail::raise(
      {Errc::invalid_argument, std::to_string(static_cast<int>(type)) + " is no ccl::DataType"});
  // An error handler has returned, and there is no result to give.
  if constexpr (!std::is_void_v<std::invoke_result_t<Body, std::type_identity<bool>>>) {
    std::abort();
  }
}

}  // namespace ccl::inline v1
