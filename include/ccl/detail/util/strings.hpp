#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// These functions parse what users type. They ignore the locale, which belongs to the program.

namespace ccl::inline v1::detail {

constexpr bool is_blank(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }

constexpr std::string_view trimmed(std::string_view input) {
  while (!input.empty() && is_blank(input.front())) input.remove_prefix(1);
  while (!input.empty() && is_blank(input.back())) input.remove_suffix(1);
  return input;
}

/// Returns the text before the first `separator`, and removes both from `rest`.
constexpr std::string_view take_until(std::string_view& rest, char separator) {
  const std::string_view first = rest.substr(0, rest.find(separator));
  rest.remove_prefix(first.size() == rest.size() ? first.size() : first.size() + 1);
  return first;
}

inline std::string upper_case(std::string_view input) {
  std::string out{input};
  for (char& c : out) {
    if (c >= 'a' && c <= 'z') c = static_cast<char>(c - 'a' + 'A');
  }
  return out;
}

/// Parses a number without a sign or a prefix. Returns nothing for other text, or on overflow.
inline std::optional<std::int64_t> parse_digits(std::string_view digits, int base = 10) noexcept {
  std::int64_t number = 0;
  const char* const end = std::to_address(digits.end());
  const auto [stop, failure] = std::from_chars(std::to_address(digits.begin()), end, number, base);
  if (failure != std::errc{} || stop != end || digits.starts_with('-')) return std::nullopt;
  return number;
}

/// Adds an entry to a comma-separated list in a message.
inline void append_listed(std::string& list, std::string_view entry) {
  list.append(list.empty() ? "" : ", ").append(entry);
}

/// Quotes user input for a message. It is truncated and loses its control characters, so that the
/// message stays one short line.
inline std::string excerpt(std::string_view input) {
  constexpr std::size_t max_length = 64;
  std::string out{'"'};
  for (const char c : input.substr(0, max_length)) {
    out += static_cast<unsigned char>(c) < ' ' ? '?' : c;
  }
  out += input.size() > max_length ? "...\"" : "\"";
  return out;
}

/// Returns whether at most `edits` insertions, deletions, substitutions or transpositions turn one
/// string into the other. The time grows as 4^edits.
constexpr bool within_edits(std::string_view a, std::string_view b, std::size_t edits) {
  if (a.size() > b.size() + edits || b.size() > a.size() + edits) return false;
  while (!a.empty() && !b.empty() && a.front() == b.front()) {
    a.remove_prefix(1);
    b.remove_prefix(1);
  }
  if (a.empty() || b.empty()) return true;
  if (edits == 0) return false;
  const bool swapped = a.size() > 1 && b.size() > 1 && a[0] == b[1] && a[1] == b[0];
  return (swapped && within_edits(a.substr(2), b.substr(2), edits - 1)) ||
         within_edits(a.substr(1), b.substr(1), edits - 1) ||
         within_edits(a.substr(1), b, edits - 1) || within_edits(a, b.substr(1), edits - 1);
}

}  // namespace ccl::inline v1::detail
