#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <string>
#include <string_view>
#include <type_traits>

#include "config.hpp"
#include "detail/util/linkage.hpp"

namespace ccl::inline v1 {

/// Says where the ranks of one communicator meet, and holds the token that lets them in. Pass it to
/// the ranks as bytes or as text, and to no one else.
class UniqueId {
 public:
  /// Makes an empty ID.
  UniqueId() = default;

  /// Starts the bootstrap root in this process, which must live until all ranks have joined, and
  /// returns at once. With `comm_id` set, it starts nothing and gives every caller the same ID.
  static UniqueId generate(const Config& config = {});

  /// Reads what `to_string` wrote, ignoring white space around it. Anything else is an error.
  static UniqueId parse(std::string_view text);

  /// Returns one word that needs no quoting in a shell.
  [[nodiscard]] std::string to_string() const;

  [[nodiscard]] bool empty() const noexcept { return bytes_ == decltype(bytes_){}; }
  explicit operator bool() const noexcept { return !empty(); }

  friend auto operator<=>(const UniqueId&, const UniqueId&) = default;

 private:
  std::array<std::byte, 128> bytes_{};
};

static_assert(sizeof(UniqueId) == 128 && std::is_trivially_copyable_v<UniqueId>);

}  // namespace ccl::inline v1

#if defined(CCL_INCLUDE_IMPL)
#include "impl/unique_id.hpp"
#endif
