#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <source_location>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../os/module.hpp"
#include "../util/codec.hpp"
#include "../util/siphash.hpp"
#include "../util/text.hpp"

namespace ccl::inline v1::detail {

/// Where a rank asks for a communicator that has no name. Ranks meet in the order of their calls,
/// so two libraries that start in another order on some rank would be joined with each other.
struct CallSite {
  static constexpr std::size_t max_earlier = 64;

  /// Equal between runs of one build of an executable. 0 if there is no site to compare.
  std::uint64_t program = 0;
  /// The source file, and the shared library if it is in one.
  std::string unit{};
  std::uint32_t line = 0;
  /// Of the name of the function that calls.
  std::uint64_t function = 0;
  /// The `mark` of each site from which this rank has called before.
  std::vector<std::uint64_t> earlier{};

  [[nodiscard]] std::string to_string() const { return text("{}:{}", unit, line); }
  [[nodiscard]] std::uint64_t mark() const { return siphash({}, bytes_of(to_string())); }

  /// Ranks may well make one communicator from different lines of a function, or from different
  /// executables.
  [[nodiscard, gnu::cold]] bool is_crossed_with(const CallSite& other) const {
    if (program == 0 || other.program == 0 || mark() == other.mark()) return false;
    if (program == other.program && (unit != other.unit || function != other.function)) return true;
    return (has_been_at(other) && !other.has_been_at(other)) ||
           (other.has_been_at(*this) && !has_been_at(*this));
  }

  void encode(Encoder& out) const {
    out.value(program).string(unit).value(line).value(function).value(
        static_cast<std::uint8_t>(earlier.size()));
    for (const std::uint64_t site : earlier) out.value(site);
  }

  static CallSite decode(Decoder& in) {
    CallSite site{in.value<std::uint64_t>(), in.string(), in.value<std::uint32_t>(),
                  in.value<std::uint64_t>()};
    site.earlier.resize(in.value<std::uint8_t>());
    for (std::uint64_t& one : site.earlier) one = in.value<std::uint64_t>();
    return site;
  }

  friend bool operator==(const CallSite&, const CallSite&) = default;

 private:
  [[nodiscard]] bool has_been_at(const CallSite& site) const {
    return std::find(earlier.begin(), earlier.end(), site.mark()) != earlier.end();
  }
};

/// Hosts may keep a library, and build it, in different folders.
[[gnu::cold]] inline CallSite locate_call(const std::source_location& where) {
  CallSite site{Module::executable().digest | 1U, where.file_name(), where.line()};
  // The lambdas of a function share a name.
  const std::string_view function = where.function_name();
  const bool is_lambda =
      function.find("<lambda") != function.npos || function.find("operator()") != function.npos;
  site.function = siphash({is_lambda ? where.line() : 0, 0}, bytes_of(function));
  const Module module = Module::holding(reinterpret_cast<std::uintptr_t>(where.file_name()));
  const auto base_name = [](std::string_view path) { return path.substr(path.rfind('/') + 1); };
  if (!module.is_executable())
    site.unit = text("{}:{}", base_name(module.path), base_name(site.unit));
  constexpr std::size_t longest = 256;
  site.unit.erase(0, site.unit.size() - std::min(site.unit.size(), longest));
  return site;
}

/// Also remembers the call. `caller` stands for the job and the rank, since a process may have
/// many.
[[gnu::cold]] inline CallSite record_call(const std::source_location& where, std::uint64_t caller) {
  CallSite site = locate_call(where);
  static std::mutex mutex;
  static std::vector<std::pair<std::uint64_t, std::uint64_t>> calls;
  const std::lock_guard lock{mutex};
  for (const auto& [who, mark] : calls) {
    if (who == caller) site.earlier.push_back(mark);
  }
  const std::pair call{caller, site.mark()};
  if (site.earlier.size() < CallSite::max_earlier &&
      std::find(calls.begin(), calls.end(), call) == calls.end()) {
    calls.push_back(call);
  }
  return site;
}

}  // namespace ccl::inline v1::detail
