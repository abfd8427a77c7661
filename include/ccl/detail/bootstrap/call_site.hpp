#pragma once

#include <algorithm>
#include <mutex>
#include <source_location>

#include "../os/archive.hpp"
#include "../os/module.hpp"
#include "../util/lists.hpp"

namespace ccl::inline v1::detail {

/// The source location at which a rank creates an unnamed communicator. Ranks are matched in the
/// order of their calls, so two libraries that start in a different order on some rank would be
/// joined to each other. The root compares call sites to detect that.
struct CallSite {
  static constexpr std::size_t max_earlier = 64;

  /// Identifies one build of an executable. It is 0 if there is no site to compare.
  std::uint64_t program = 0;
  /// The source file, and the shared library if it is in one.
  std::string unit{};
  std::uint32_t line = 0;
  /// A hash of the calling function's name.
  std::uint64_t function = 0;
  /// The `hash` of each site from which this rank has called before.
  std::vector<std::uint64_t> earlier{};

  [[nodiscard, gnu::cold]] std::uint64_t hash() const { return siphash({line, 0}, bytes_of(unit)); }

  /// Returns whether the two ranks seem to create different communicators. Ranks may legitimately
  /// create the same one from different lines of a function, or from different executables.
  [[nodiscard, gnu::cold]] bool conflicts_with(const CallSite& other) const {
    if (program == 0 || other.program == 0 || hash() == other.hash()) return false;
    if (program == other.program && (unit != other.unit || function != other.function)) return true;
    return (has_visited(other) && !other.has_visited(other)) ||
           (other.has_visited(*this) && !has_visited(*this));
  }

  void serialize(Archive& archive) { archive(program, unit, line, function, earlier); }

  friend bool operator==(const CallSite&, const CallSite&) = default;

  /// Returns whether this rank has called from `site` before.
  [[nodiscard]] bool has_visited(const CallSite& site) const {
    return index_of(earlier, site.hash()) >= 0;
  }
};

[[gnu::cold]] inline CallSite locate_call(const std::source_location& where) {
  CallSite site{Module::executable().digest | 1U, where.file_name(), where.line()};
  // The lambdas of a function share a name.
  const std::string_view function = where.function_name();
  const bool is_lambda =
      function.find("<lambda") != function.npos || function.find("operator()") != function.npos;
  site.function = siphash({is_lambda ? where.line() : 0, 0}, bytes_of(function));
  const Module module = Module::containing(reinterpret_cast<std::uintptr_t>(where.file_name()));
  // Hosts may build and install a library in different folders, so only base names count.
  const auto base_name = [](std::string_view path) { return path.substr(path.rfind('/') + 1); };
  if (!module.is_executable())
    site.unit = text("{}:{}", base_name(module.path), base_name(site.unit));
  constexpr std::size_t longest = 256;
  site.unit.erase(0, site.unit.size() - std::min(site.unit.size(), longest));
  return site;
}

/// Locates the call and adds it to the history of `caller`. That identifies the job and the rank,
/// since a process may hold many.
[[gnu::cold]] inline CallSite record_call(const std::source_location& where, std::uint64_t caller) {
  CallSite site = locate_call(where);
  static std::mutex mutex;
  static std::vector<std::uint64_t> history;  // Each caller is followed by its site's hash.
  const std::lock_guard lock{mutex};
  for (std::size_t i = 0; i + 1 < history.size(); i += 2) {
    if (history[i] == caller) site.earlier.push_back(history[i + 1]);
  }
  if (site.earlier.size() < CallSite::max_earlier && !site.has_visited(site)) {
    history.insert(history.end(), {caller, site.hash()});
  }
  return site;
}

}  // namespace ccl::inline v1::detail
