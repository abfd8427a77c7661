#include "flags.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <limits>
#include <optional>

namespace bench {
namespace {

struct Mention {
  std::string_view name;
  std::optional<std::string_view> value;
};

Mention split_flag(std::string_view argument) {
  const bool is_long = argument.starts_with("--");
  const std::size_t end = is_long ? argument.find('=') : 2;
  if (end >= argument.size()) return {argument, std::nullopt};
  return {argument.substr(0, end), argument.substr(is_long ? end + 1 : end)};
}

template <class Number>
std::optional<Number> to_number(std::string_view text) {
  Number number{};
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || stop != text.data() + text.size()) return std::nullopt;
  return number;
}

}  // namespace

std::vector<std::string_view> parse_flags(Arguments arguments, std::span<const Flag> flags) {
  std::vector<std::string_view> positional;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string_view argument = arguments[i];
    if (!argument.starts_with('-')) {
      positional.push_back(argument);
      continue;
    }
    Mention mention = split_flag(argument);
    const auto flag = std::ranges::find_if(flags, [&](const Flag& candidate) {
      return mention.name == candidate.short_name || mention.name == candidate.long_name;
    });
    if (flag == flags.end()) throw UsageError{fmt::format("unknown flag {}", mention.name)};
    if (flag->value_name.empty()) {
      if (mention.value) throw UsageError{fmt::format("{} takes no value", mention.name)};
    } else if (!mention.value) {
      if (++i == arguments.size()) throw UsageError{fmt::format("{} needs a value", mention.name)};
      mention.value = arguments[i];
    }
    try {
      flag->set(mention.value.value_or(""));
    } catch (const UsageError& error) {
      throw UsageError{fmt::format("{}: {}", mention.name, error.what())};
    }
  }
  return positional;
}

std::string describe_flags(std::span<const Flag> flags) {
  std::string out;
  for (const Flag& flag : flags) {
    out += fmt::format("  {:2} {:24} {}\n", flag.short_name,
                       fmt::format("{} {}", flag.long_name, flag.value_name), flag.help);
  }
  return out;
}

std::size_t parse_size(std::string_view text) {
  constexpr std::string_view suffixes = "KkMmGg";
  const std::size_t suffix = text.empty() ? std::string_view::npos : suffixes.find(text.back());
  const std::size_t shift = suffix == std::string_view::npos ? 0 : 10 * (suffix / 2 + 1);
  const auto number = to_number<std::size_t>(text.substr(0, text.size() - (shift > 0 ? 1 : 0)));
  // The spare top bits let callers add and scale sizes without overflow.
  if (!number || *number > std::numeric_limits<std::size_t>::max() >> 16 >> shift) {
    throw UsageError{fmt::format("'{}' is not a size such as 8, 32K, 256M or 1G", text)};
  }
  return *number << shift;
}

int parse_int(std::string_view text, int least, int most) {
  const auto number = to_number<int>(text);
  if (!number || *number < least || *number > most) {
    throw UsageError{fmt::format("'{}' is not a whole number from {} to {}", text, least, most)};
  }
  return *number;
}

std::size_t parse_choice(std::string_view text, const std::vector<std::string_view>& choices) {
  const auto found = std::ranges::find(choices, text);
  if (found == choices.end()) {
    throw UsageError{fmt::format("'{}' is not one of {}", text, fmt::join(choices, ", "))};
  }
  return static_cast<std::size_t>(found - choices.begin());
}

std::vector<std::string_view> split_list(std::string_view text) {
  std::vector<std::string_view> items;
  for (std::size_t start = 0; start <= text.size();) {
    const std::size_t end = std::min(text.find(',', start), text.size());
    items.push_back(text.substr(start, end - start));
    start = end + 1;
  }
  return items;
}

int run_main(int argc, char** argv, int (*body)(Arguments)) {
  try {
    return body(Arguments{argv, static_cast<std::size_t>(argc)}.subspan(1));
  } catch (const std::exception& error) {
    const std::string_view path = argv[0];
    fmt::print(stderr, "{}: {}\n", path.substr(path.rfind('/') + 1), error.what());
    return dynamic_cast<const UsageError*>(&error) != nullptr ? 2 : 1;
  }
}

}  // namespace bench
