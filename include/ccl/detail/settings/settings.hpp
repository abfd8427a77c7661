#pragma once

#include <unistd.h>

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../../config.hpp"
#include "../../result.hpp"
#include "../util/log.hpp"
#include "../util/text.hpp"
#include "../util/words.hpp"
#include "environment.hpp"
#include "file.hpp"
#include "table.hpp"

namespace ccl::inline v1::detail {

/// One setting that has a value, fit to be printed.
struct SettingOrigin {
  std::string name;
  std::string value;
  std::string source;
};

struct Settings {
  Config config;
  std::vector<SettingOrigin> origins{};
  std::vector<std::string> warnings{};

  /// Bounded, so that a huge file cannot flood the log.
  void warn(std::string warning) {
    constexpr std::size_t most = 64;
    if (warnings.size() < most) warnings.push_back(std::move(warning));
  }
};

/// The variable that `entry` was probably meant to be, or nothing if it is right or not ccl's.
inline std::string likely_name(const Variable& entry, bool in_file) {
  const std::string upper = upper_case(entry.name);
  const bool prefixed = upper.starts_with("CCL_");
  if (!prefixed && !in_file) return {};
  const std::string_view stem = std::string_view{upper}.substr(prefixed ? 4 : 0);
  // Other libraries use CCL_ too, so a short name must be closer than a long one.
  std::size_t allowed = stem.size() < 7 ? 1 : 2;
  if (!prefixed) allowed = 0;
  for (std::size_t edits = 0; edits <= allowed; ++edits) {
    std::string match;
    const auto consider = [&](std::string_view field) {
      const std::string known = upper_case(field);
      if (within_edits(stem, known, edits)) match = text("CCL_{}", known);
    };
    for (const Setting& row : settings_table) consider(row.field);
    for (const std::string_view field : reserved_settings) consider(field);
    if (!match.empty()) return match == entry.name ? std::string{} : match;
  }
  return {};
}

inline void warn_of_near_misses(const Variables& source, Settings& settings) {
  for (const Variable& entry : source.entries) {
    const std::string likely = likely_name(entry, !source.path.empty());
    if (likely.empty()) continue;
    settings.warn(text("{} is not a setting; did you mean {}?", source.source_of(entry), likely));
  }
}

/// The first line wins, as in NCCL. A shell would take the last, so a conflict is worth a word.
inline void warn_of_repeats(const Variables& source, const Variable& used, Settings& settings) {
  for (const Variable& entry : source.entries) {
    if (entry.line > used.line && entry.name == used.name && entry.value != used.value) {
      settings.warn(text("{} is ignored; line {} sets it", source.source_of(entry), used.line));
    }
  }
}

/// Fills one unset field from the first source that has it.
inline MaybeError look_up_setting(const Setting& row, const std::vector<const Variables*>& sources,
                                  Settings& settings) {
  const std::string name = text("CCL_{}", upper_case(row.field));
  // Blank text counts as unset.
  row.assign(settings.config, {});
  for (const Variables* source : sources) {
    const Variable* own = source->find(name);
    const bool borrow = own == nullptr && row.in_nccl == InNccl::yes;
    const Variable* entry = borrow ? source->find(text("N{}", name)) : own;
    if (entry == nullptr) continue;
    if (row.assign(settings.config, trimmed(entry->value))) {
      settings.origins.push_back(
          {name, row.show(settings.config).value_or(""), source->source_of(*entry)});
      warn_of_repeats(*source, *entry, settings);
      return std::nullopt;
    }
    const std::string problem = text("{} is {}; expected {}", source->source_of(*entry),
                                     excerpt(entry->value), row.accepted);
    if (!borrow) return invalid_argument("{}", problem);
    // It was written for NCCL, which knows more values and may run in this process too.
    settings.warn(text("{}, so ccl ignores it", problem));
  }
  return std::nullopt;
}

/// The whole of the rules, with no I/O and no state.
inline Result<Settings> merge_settings(const Config& given, const Variables& environment,
                                       const SettingsFiles& files) {
  Settings settings{.config = given, .warnings = files.warnings};
  std::vector<const Variables*> sources{&environment};
  for (const Variables& file : files.files) sources.push_back(&file);

  Config scratch;
  for (const Setting& row : settings_table) {
    if (const std::optional<std::string> value = row.show(given)) {
      // A field is valid if its text is, so each rule is written once.
      const std::string source = text("Config::{}", row.field);
      if (!row.assign(scratch, *value)) {
        return invalid_argument("{} is {}; expected {}", source, *value, row.accepted);
      }
      settings.origins.push_back({text("CCL_{}", upper_case(row.field)), *value, source});
    } else if (MaybeError error = look_up_setting(row, sources, settings)) {
      return *error;
    }
  }
  for (const Variables* source : sources) warn_of_near_misses(*source, settings);
  return settings;
}

/// NCCL passes over a topology file that it cannot read, and machine images count on that. Some
/// virtual machines publish theirs in a fixed place.
[[gnu::cold]] inline void apply_nccl_topology_rules(Settings& settings) {
  std::optional<std::string>& file = settings.config.topo_file;
  const auto readable = [](const char* path) { return ::access(path, R_OK) == 0; };
  for (auto origin = settings.origins.begin(); origin != settings.origins.end(); ++origin) {
    if (!origin->source.starts_with("NCCL_TOPO_FILE") || readable(file->c_str())) continue;
    settings.warn(text("{} cannot be read, so ccl ignores it", origin->source));
    settings.origins.erase(origin);
    file.reset();
    break;
  }
  const char* const published = "/var/run/nvidia-topologyd/virtualTopology.xml";
  if (file || !readable(published)) return;
  file = published;
  settings.origins.push_back({"CCL_TOPO_FILE", published, "the default, since the file is there"});
}

/// As they were at the first call. Only the sources above them can say how long to wait for one.
inline const Result<SettingsFiles>& settings_files(const Config& given,
                                                   const Variables& environment) {
  static const Result<SettingsFiles> files = read_settings_files(
      settings_paths(environment),
      given.timeout.value_or(
          DurationValue::parse(environment.value_of("CCL_TIMEOUT")).value_or(default_timeout)));
  return files;
}

/// The settings of this process: the environment as it is now, the files as they were at first.
inline Result<Settings> load_settings(const Config& given) {
#if defined(CCL_NO_ENV)
  return merge_settings(given, {}, {});
#else
  const Variables environment = read_environment();
  const Result<SettingsFiles>& files = settings_files(given, environment);
  if (!files) return files.error();
  Result<Settings> settings = merge_settings(given, environment, *files);
  if (settings) apply_nccl_topology_rules(*settings);
  return settings;
#endif
}

/// `given`, checked, with its unset fields filled from the environment and the files. Fields found
/// nowhere stay unset.
inline Result<Config> resolve_settings(const Config& given) {
  Result<Settings> settings = load_settings(given);
  if (!settings) return settings.error();
  if (!settings->warnings.empty()) {
    // A log that cannot be opened at once is left to the communicator, which opens it next.
    Config hurried = settings->config;
    hurried.timeout = std::chrono::milliseconds{1};
    if (const Result<Log> log = Log::open(hurried, -1)) {
      for (const std::string& warning : settings->warnings) log->warn_once(warning);
    }
  }
  return std::move(settings->config);
}

}  // namespace ccl::inline v1::detail
