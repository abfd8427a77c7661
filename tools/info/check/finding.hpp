#pragma once

#include <fmt/format.h>

#include <string>
#include <vector>

namespace info {

/// Something that the check has found, in plain words.
struct Finding {
  /// docs/troubleshooting.md lists the kinds.
  std::string kind;
  /// The hosts at fault, as far as they are known.
  std::vector<int> hosts;
  std::string text;
  std::string cause;
  /// Otherwise it is only a note, which need not harm a job.
  bool is_problem = true;
};

/// Joins the first few of the names.
inline std::string short_list(std::vector<std::string> names) {
  constexpr std::size_t shown = 8;
  const std::size_t count = names.size();
  names.resize(std::min(count, shown));
  return fmt::format("{}{}", fmt::join(names, ", "),
                     count > shown ? fmt::format(" and {} more", count - shown) : "");
}

inline double megabytes_per_second(double byte_time) { return 1e-6 / byte_time; }

inline std::string rate_text(double byte_time) {
  const double rate = megabytes_per_second(byte_time);
  return rate < 999 ? fmt::format("{:.3g} MB/s", rate) : fmt::format("{:.3g} GB/s", rate / 1000);
}

inline std::string latency_text(double seconds) {
  return seconds < 999e-6 ? fmt::format("{:.3g} us", seconds * 1e6)
                          : fmt::format("{:.1f} ms", seconds * 1e3);
}

}  // namespace info
