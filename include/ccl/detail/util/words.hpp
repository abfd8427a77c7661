#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// Reading what people type. Nothing here depends on the locale, which belongs to the program.

namespace ccl::inline v1::detail {

constexpr bool is_blank(char letter) { return letter == ' ' || (letter >= '\t' && letter <= '\r'); }

constexpr bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

constexpr std::string_view trimmed(std::string_view words) {
  while (!words.empty() && is_blank(words.front())) words.remove_prefix(1);
  while (!words.empty() && is_blank(words.back())) words.remove_suffix(1);
  return words;
}

/// Removes the text up to the first `separator` from `rest`, and that too, and returns the text.
constexpr std::string_view take_until(std::string_view& rest, char separator) {
  const std::string_view first = rest.substr(0, rest.find(separator));
  rest.remove_prefix(first.size() == rest.size() ? first.size() : first.size() + 1);
  return first;
}

inline std::string upper_case(std::string_view words) {
  std::string out{words};
  for (char& letter : out) {
    if (letter >= 'a' && letter <= 'z') letter = static_cast<char>(letter - 'a' + 'A');
  }
  return out;
}

/// Digits only, in base 10 or 16. Empty for anything else, or a number that does not fit.
constexpr std::optional<std::int64_t> parse_digits(std::string_view digits, int base = 10) {
  if (digits.empty()) return std::nullopt;
  std::int64_t number = 0;
  for (const char letter : digits) {
    int digit = base;
    if (is_digit(letter)) digit = letter - '0';
    if (letter >= 'a' && letter <= 'f') digit = letter - 'a' + 10;
    if (letter >= 'A' && letter <= 'F') digit = letter - 'A' + 10;
    if (digit >= base || number > (INT64_MAX - digit) / base) return std::nullopt;
    number = (number * base) + digit;
  }
  return number;
}

/// In quotes, cut short and without control characters, so that a message stays one short line.
inline std::string excerpt(std::string_view words) {
  constexpr std::size_t longest = 64;
  std::string out{'"'};
  for (const char letter : words.substr(0, longest)) {
    out += static_cast<unsigned char>(letter) < ' ' ? '?' : letter;
  }
  out += words.size() > longest ? "...\"" : "\"";
  return out;
}

/// Whether at most `edits` letters added, dropped, changed or swapped turn one word into the other.
/// The time grows as 4^edits.
constexpr bool within_edits(std::string_view one, std::string_view other, std::size_t edits) {
  if (one.size() > other.size() + edits || other.size() > one.size() + edits) return false;
  while (!one.empty() && !other.empty() && one.front() == other.front()) {
    one.remove_prefix(1);
    other.remove_prefix(1);
  }
  if (one.empty() || other.empty()) return true;
  if (edits == 0) return false;
  const bool swapped =
      one.size() > 1 && other.size() > 1 && one[0] == other[1] && one[1] == other[0];
  return (swapped && within_edits(one.substr(2), other.substr(2), edits - 1)) ||
         within_edits(one.substr(1), other.substr(1), edits - 1) ||
         within_edits(one.substr(1), other, edits - 1) ||
         within_edits(one, other.substr(1), edits - 1);
}

}  // namespace ccl::inline v1::detail
