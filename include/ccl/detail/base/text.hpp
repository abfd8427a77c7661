#pragma once

#include <concepts>
#include <initializer_list>
#include <string>
#include <string_view>
#include <system_error>

#include "../../error.hpp"
#include "resource_limits.hpp"

namespace ccl::inline v1::detail {

/// One piece of a message. Messages are built without fmt, which `CCL_NO_LOG` leaves out.
class TextPiece {
 public:
  TextPiece(const char* words) : characters{words}, size_{terminated} {}
  TextPiece(std::string_view words) : characters{words.data()}, size_{words.size()} {}
  TextPiece(const std::string& words) : characters{words.data()}, size_{words.size()} {}

  template <std::integral Number>
    requires(sizeof(Number) > 1)
  TextPiece(Number number)
      : integer{static_cast<unsigned long long>(number)},
        size_{std::signed_integral<Number> ? signed_number : unsigned_number} {}

  void append_to(std::string& out) const {
    if (size_ == signed_number) {
      out += std::to_string(static_cast<long long>(integer));
    } else if (size_ == unsigned_number) {
      out += std::to_string(integer);
    } else {
      out +=
          size_ == terminated ? std::string_view{characters} : std::string_view{characters, size_};
    }
  }

 private:
  // Sizes that no text has. Two words a piece keep the hundreds of messages' code small.
  static constexpr std::size_t terminated = ~std::size_t{0};
  static constexpr std::size_t signed_number = terminated - 1;
  static constexpr std::size_t unsigned_number = terminated - 2;

  union {
    const char* characters;
    unsigned long long integer;
  };
  std::size_t size_;
};

[[gnu::noinline]] inline std::string join_pieces(std::initializer_list<TextPiece> pieces) {
  std::string out;
  for (const TextPiece& piece : pieces) piece.append_to(out);
  return out;
}

/// Concatenates strings and integers.
template <class... Pieces>
std::string text(const Pieces&... pieces) {
  return join_pieces({TextPiece{pieces}...});
}

[[gnu::cold, gnu::noinline]] inline Error error_of(Errc code,
                                                   std::initializer_list<TextPiece> pieces,
                                                   int errno_value = 0) {
  std::string message = join_pieces(pieces);
  if (code == Errc::system) {
    message += ": " + std::generic_category().message(errno_value) + limits_behind(errno_value);
  }
  return {code, message};
}

template <class... Pieces>
Error invalid_argument(const Pieces&... pieces) {
  return error_of(Errc::invalid_argument, {TextPiece{pieces}...});
}

/// "<pieces>: <what errno_value means>".
template <class... Pieces>
Error system_error(int errno_value, const Pieces&... pieces) {
  return error_of(Errc::system, {TextPiece{pieces}...}, errno_value);
}

}  // namespace ccl::inline v1::detail
