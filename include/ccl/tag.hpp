#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace ccl::inline v1 {

/// Labels a host message. A receive takes only messages with its own tag, so messages with
/// different tags may overtake each other. A call without a tag has tag 0.
class Tag {
 public:
  /// A call refuses a tag whose number is not from 0 to `INT_MAX`.
  template <class Number>
    requires std::is_integral_v<Number> || std::is_enum_v<Number>
  constexpr explicit Tag(Number number)
      : value_{static_cast<std::uint64_t>(number) <= INT_MAX ? static_cast<int>(number) : -1} {}

  /// Returns the number, or -1 if it is out of range.
  [[nodiscard]] constexpr int value() const noexcept { return value_; }

 private:
  int value_;
};

/// Stands for the peer of a host `recv` or a `probe` that takes a message from any rank. It is not
/// -1, so that a neighbour's rank which is off by one stays an error.
inline constexpr int any_source = INT_MIN;

/// What `probe` has found out about a message.
struct MessageInfo {
  int source = -1;
  std::size_t bytes = 0;
};

}  // namespace ccl::inline v1
