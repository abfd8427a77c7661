#pragma once

#include <climits>

#include "../../config.hpp"
#include "../algorithms/table.hpp"
#include "../util/strings.hpp"
#include "../util/text.hpp"

// The kinds of value that a setting can have. Each says what it accepts, and `parse` reads back
// whatever `show` writes for a valid value.

namespace ccl::inline v1::detail {

struct TextValue {
  static constexpr std::string_view accepted = "any text";
  static std::optional<std::string> parse(std::string_view words) {
    if (words.empty()) return std::nullopt;
    return std::string{words};
  }
  static std::string show(const std::string& value) { return value; }
};

struct SecretValue : TextValue {
  static std::string show(const std::string& /*value*/) { return "(hidden)"; }
};

/// NCCL's own networks get one spelling each. Any other name is a plugin's.
struct NetValue : TextValue {
  static std::optional<std::string> parse(std::string_view words) {
    const std::string word = upper_case(words);
    if (word == "IB" || word == "VERBS") return "IB";
    return word == "SOCKET" || word == "TCP" ? "Socket" : TextValue::parse(words);
  }
};

template <int Min, int Max = INT_MAX>
struct IntegerValue {
  static constexpr std::string_view accepted =
      std::array{"a whole number, 0 or more, or -1 for automatic", "a whole number, 0 or more",
                 "a whole number, 1 or more"}[Min + 1];
  static std::optional<int> parse(std::string_view words) {
    const bool hexadecimal = words.starts_with("0x") || words.starts_with("0X");
    const auto number =
        words == "-1" ? -1 : parse_digits(words.substr(hexadecimal ? 2 : 0), hexadecimal ? 16 : 10);
    if (!number || *number < Min || *number > Max) return std::nullopt;
    return static_cast<int>(*number);
  }
  static std::string show(int value) { return text("{}", value); }
};

struct ZeroToTwoValue : IntegerValue<0, 2> {
  static constexpr std::string_view accepted = "0, 1 or 2";
};

struct TrafficClassValue : IntegerValue<-1, 255> {
  static constexpr std::string_view accepted = "a whole number from 0 to 255";
};

struct ServiceLevelValue : IntegerValue<-1, 15> {
  static constexpr std::string_view accepted = "a whole number from 0 to 15";
};

struct PartitionIndexValue : IntegerValue<0, 0xFFFF> {
  static constexpr std::string_view accepted = "an index into the port's table of partition keys";
};

struct RetryCountValue : IntegerValue<0, 7> {
  static constexpr std::string_view accepted = "a whole number from 0 to 7";
};

struct QueuePairCountValue : IntegerValue<1, 128> {
  static constexpr std::string_view accepted = "a whole number from 1 to 128";
};

struct PortRangeValue {
  static constexpr std::string_view accepted =
      "a port from 1 to 65535, or the lowest and the highest of a range, such as 30001-30020";
  static std::optional<PortRange> parse(std::string_view words) {
    // Firewalls write a colon, sysctl writes a blank, and word processors write an en dash.
    const std::string_view low = words.substr(0, words.find_first_not_of("0123456789"));
    std::string_view high = trimmed(words.substr(low.size()));
    for (const std::string_view separator : {"-", ":", "..", "\xE2\x80\x93"}) {
      if (!high.starts_with(separator)) continue;
      high = trimmed(high.substr(separator.size()));
      break;
    }
    const std::int64_t first = parse_digits(low).value_or(0);
    const std::int64_t last = low == words ? first : parse_digits(high).value_or(0);
    if (first < 1 || last < first || last > 0xFFFF) return std::nullopt;
    return PortRange{static_cast<int>(first), static_cast<int>(last)};
  }
  static std::string show(PortRange value) {
    return value.first == value.last ? text("{}", value.first)
                                     : text("{}-{}", value.first, value.last);
  }
};

/// A power of two, in bytes or with K or M.
template <int Min, int Max>
struct ChunkValue : IntegerValue<0> {
  static std::optional<int> parse(std::string_view words) {
    const std::string_view number = words.substr(0, words.find_first_of("KkMm"));
    const std::string suffix = upper_case(words.substr(number.size()));
    std::int64_t bytes = IntegerValue::parse(trimmed(number)).value_or(0);
    const bool has_unit = suffix.size() == 1 || suffix == "KIB" || suffix == "MIB";
    if (!suffix.empty()) bytes = has_unit ? bytes << (suffix[0] == 'K' ? 10 : 20) : 0;
    if (bytes < Min || bytes > Max || (bytes & (bytes - 1)) != 0) return std::nullopt;
    return static_cast<int>(bytes);
  }
};

struct HostChunkValue : ChunkValue<4 << 10, 256 << 10> {
  static constexpr std::string_view accepted =
      "a power of two from 4K to 256K, such as 8192 or 64K";
};

struct DeviceChunkValue : ChunkValue<8 << 10, 4 << 20> {
  static constexpr std::string_view accepted = "a power of two from 8K to 4M, such as 8192 or 64K";
};

struct SwitchValue {
  static constexpr std::string_view accepted = "0 or 1 (also false or true, no or yes, off or on)";
  static std::optional<bool> parse(std::string_view words) {
    const std::string word = upper_case(words);
    if (word == "1" || word == "TRUE" || word == "YES" || word == "ON") return true;
    if (word == "0" || word == "FALSE" || word == "NO" || word == "OFF") return false;
    return std::nullopt;
  }
  static std::string show(bool value) { return value ? "1" : "0"; }
};

struct DurationValue {
  static constexpr std::string_view accepted =
      "seconds, or a number with ms, s or m, such as 90, 500ms or 1.5m; 0 is for ever";

  static std::optional<std::chrono::milliseconds> parse(std::string_view words) {
    const std::string_view number = words.substr(0, words.find_first_not_of("0123456789."));
    const std::string suffix = upper_case(trimmed(words.substr(number.size())));
    std::int64_t unit = 0;
    if (suffix == "MS") unit = 1;
    if (suffix == "S" || suffix.empty()) unit = 1000;
    if (suffix == "M") unit = 60'000;

    // 1.25 is read as 125 / 100, which is exact.
    std::string digits{number};
    std::size_t decimals = 0;
    if (const std::size_t point = digits.find('.'); point != std::string::npos) {
      decimals = digits.erase(point, 1).size() - point;
    }
    const std::optional<std::int64_t> scaled = parse_digits(digits);
    if (unit == 0 || !scaled || *scaled > INT64_MAX / unit) return std::nullopt;
    std::int64_t count = *scaled * unit;
    // Rounds up, or a very short time would mean for ever.
    for (; decimals > 0; --decimals) count = (count / 10) + (count % 10 == 0 ? 0 : 1);
    return std::chrono::milliseconds{count};
  }

  static std::string show(std::chrono::milliseconds value) {
    const auto count = value.count();
    return count % 1000 == 0 ? text("{}s", count / 1000) : text("{}ms", count);
  }
};

/// `Names` has one word for each enumerator, in their order.
template <class Enum, const auto& Names>
struct ChoiceValue {
  static std::optional<Enum> parse(std::string_view words) {
    for (std::size_t index = 0; index < Names.size(); ++index) {
      if (upper_case(words) == upper_case(Names[index])) return static_cast<Enum>(index);
    }
    return std::nullopt;
  }
  static std::string show(Enum value) {
    const auto index = static_cast<std::size_t>(value);
    return index < Names.size() ? std::string{Names[index]} : text("{}", static_cast<int>(value));
  }
};

/// The words of CCL_ALGO: those of the enumerators of `Algorithm`, and then every other name in
/// the table of algorithms. `list` says what the setting accepts.
struct AlgorithmWords {
  std::array<std::string_view, 4 + algorithm_count> words{"auto", "ring", "tree", "direct"};
  std::size_t count = 4;
  std::array<char, 32 * algorithm_infos.size()> list{};

  constexpr AlgorithmWords() {
    for (const AlgorithmInfo& row : algorithm_infos) {
      std::size_t index = 0;
      while (index < count && words[index] != row.name) ++index;
      if (index == count) words[count++] = row.name;
    }
    std::size_t end = 0;
    for (std::size_t index = 0; index < count; ++index) {
      const std::string_view separator = index == 0 ? "" : (index + 1 < count ? ", " : " or ");
      for (const char letter : separator) list[end++] = letter;
      for (const char letter : words[index]) list[end++] = letter;
    }
    for (const char letter : std::string_view{", or a list such as ring,tree;allreduce:^ring"})
      list[end++] = letter;
  }
  [[nodiscard]] constexpr std::size_t size() const { return count; }
  constexpr std::string_view operator[](std::size_t index) const { return words[index]; }
};

inline constexpr AlgorithmWords algorithm_words;

struct AlgorithmValue : ChoiceValue<Algorithm, algorithm_words> {
  static constexpr std::string_view accepted = algorithm_words.list.data();
};

inline constexpr std::array<std::string_view, 5> log_level_words{"NONE", "VERSION", "WARN", "INFO",
                                                                 "TRACE"};

struct LogLevelValue : ChoiceValue<LogLevel, log_level_words> {
  static constexpr std::string_view accepted = "NONE, VERSION, WARN, INFO or TRACE";
  static std::optional<LogLevel> parse(std::string_view words) {
    // NCCL has this level between INFO and TRACE.
    return upper_case(words) == "ABORT" ? LogLevel::info : ChoiceValue::parse(words);
  }
};

inline constexpr std::array<std::string_view, 2> socket_family_words{"AF_INET", "AF_INET6"};

struct SocketFamilyValue : ChoiceValue<SocketFamily, socket_family_words> {
  static constexpr std::string_view accepted = "AF_INET or AF_INET6 (also IPv4 or IPv6)";
  static std::optional<SocketFamily> parse(std::string_view words) {
    const std::string word = upper_case(words);
    if (word == "IPV4") return SocketFamily::ipv4;
    return word == "IPV6" ? SocketFamily::ipv6 : ChoiceValue::parse(words);
  }
};

inline constexpr std::array<std::string_view, 10> path_level_words{
    "LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS"};

struct PathLevelValue : ChoiceValue<PathLevel, path_level_words> {
  static constexpr std::string_view accepted =
      "LOC, NVL, NVB, C2C, PIX, PXB, P2C, PXN, PHB or SYS, or NCCL's number for one";
  static std::optional<PathLevel> parse(std::string_view words) {
    // NCCL's numbers are older than most of the names.
    constexpr std::array numbered{PathLevel::loc, PathLevel::pix, PathLevel::pxb, PathLevel::phb};
    const std::optional<int> number = IntegerValue<0>::parse(words);
    if (!number) return ChoiceValue::parse(words);
    return *number < 4 ? numbered[static_cast<std::size_t>(*number)] : PathLevel::sys;
  }
  static std::string show(PathLevel value) {
    // A bare number would be read back as one of NCCL's.
    const bool is_named = value >= PathLevel::loc && value <= PathLevel::sys;
    return is_named ? ChoiceValue::show(value) : text("PathLevel({})", static_cast<int>(value));
  }
};

}  // namespace ccl::inline v1::detail
