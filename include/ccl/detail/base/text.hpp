#pragma once

#include <concepts>
#include <initializer_list>
#include <string>
#include <string_view>
#include <system_error>

#include "../../error.hpp"

namespace ccl::inline v1::detail {

/// One piece of a message. Messages are built without fmt, which `CCL_NO_LOG` leaves out.
class TextPiece {
 public:
  TextPiece(const char* words) : words_{words} {}
  TextPiece(std::string_view words) : words_{words} {}
  TextPiece(const std::string& words) : words_{words} {}
  template <std::integral Number>
    requires(sizeof(Number) > 1)
  TextPiece(Number number)
      : kind_{std::signed_integral<Number> ? Kind::signed_number : Kind::unsigned_number},
        number_{static_cast<unsigned long long>(number)} {}

  void append_to(std::string& out) const {
    if (kind_ == Kind::words) {
      out += words_;
    } else if (kind_ == Kind::signed_number) {
      out += std::to_string(static_cast<long long>(number_));
    } else {
      out += std::to_string(number_);
    }
  }

 private:
  enum class Kind { words, signed_number, unsigned_number };
  Kind kind_ = Kind::words;
  std::string_view words_;
  unsigned long long number_ = 0;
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

template <class... Pieces>
[[gnu::cold]] Error invalid_argument(const Pieces&... pieces) {
  return {Errc::invalid_argument, text(pieces...)};
}

/// "<pieces>: <what errno_value means>".
template <class... Pieces>
[[gnu::cold]] Error system_error(int errno_value, const Pieces&... pieces) {
  return {Errc::system, text(pieces..., ": ", std::generic_category().message(errno_value))};
}

}  // namespace ccl::inline v1::detail
