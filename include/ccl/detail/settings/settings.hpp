#pragma once

#include "../os/log.hpp"
#include "file.hpp"
#include "table.hpp"

// This folder fills in a Config. table.hpp has a row for each setting, and values.hpp parses the
// values. A field that the program has set takes precedence. Otherwise the environment and then
// each settings file is searched for CCL_NAME, and for NCCL_NAME if NCCL has the same setting.

namespace ccl::inline v1::detail {

/// A setting's value as text, and where it came from.
struct SettingOrigin {
  std::string name;
  std::string value;
  std::string source;
};

struct Settings {
  Config config;
  std::vector<SettingOrigin> origins{};
  std::vector<std::string> warnings{};

  /// Keeps only the first warnings, so that a huge file cannot flood the log.
  void warn(std::string warning) {
    constexpr std::size_t max_warnings = 64;
    if (warnings.size() < max_warnings) warnings.push_back(std::move(warning));
  }
};

/// Returns the name that `entry` is probably a misspelling of. Returns an empty string if the name
/// is right, or is not one of ccl's.
inline std::string suggest_name(const Variable& entry, bool in_file) {
  const std::string upper = upper_case(entry.name);
  const bool prefixed = upper.starts_with("CCL_");
  if (!prefixed && !in_file) return {};
  const std::string_view stem = std::string_view{upper}.substr(prefixed ? 4 : 0);
  // Other libraries use CCL_ too, so a short name must be closer than a long one.
  const std::size_t max_edits = !prefixed ? 0 : (stem.size() < 7 ? 1 : 2);
  for (std::size_t edits = 0; edits <= max_edits; ++edits) {
    // CCL_CONF_FILE has no field in Config, and so no row.
    std::string_view match = within_edits(stem, "CONF_FILE", edits) ? "conf_file" : "";
    for (auto row = settings_table.rbegin(); row != settings_table.rend() && match.empty(); ++row) {
      if (within_edits(stem, upper_case(row->field), edits)) match = row->field;
    }
    if (match.empty()) continue;
    const std::string name = variable_name(match);
    return name == entry.name ? std::string{} : name;
  }
  return {};
}

inline void warn_of_misspellings(const Variables& source, Settings& settings) {
  for (const Variable& entry : source.entries) {
    const std::string suggestion = suggest_name(entry, !source.path.empty());
    if (suggestion.empty()) continue;
    settings.warn(
        text("{} is not a setting; did you mean {}?", source.source_of(entry), suggestion));
  }
}

/// The first line wins, as in NCCL. A shell would take the last one, so a conflict gets a warning.
inline void warn_of_duplicates(const Variables& source, const Variable& used, Settings& settings) {
  for (const Variable& entry : source.entries) {
    if (entry.line > used.line && entry.name == used.name && entry.value != used.value) {
      settings.warn(text("{} is ignored; line {} sets it", source.source_of(entry), used.line));
    }
  }
}

/// Fills one unset field from the first source that has it.
inline MaybeError look_up_setting(const Setting& row, const std::vector<const Variables*>& sources,
                                  Settings& settings) {
  const std::string name = variable_name(row.field);
  // Blank text counts as unset.
  row.assign(settings.config, {});
  for (const Variables* source : sources) {
    const Variable* own = source->find(name);
    const bool from_nccl = own == nullptr && row.in_nccl == InNccl::yes;
    const Variable* entry = from_nccl ? source->find(text("N{}", name)) : own;
    if (entry == nullptr) continue;
    if (row.assign(settings.config, trimmed(entry->value))) {
      settings.origins.push_back(
          {name, row.show(settings.config).value_or(""), source->source_of(*entry)});
      warn_of_duplicates(*source, *entry, settings);
      return std::nullopt;
    }
    const std::string problem = text("{} is {}; expected {}", source->source_of(*entry),
                                     excerpt(entry->value), row.type->accepted);
    if (!from_nccl) return invalid_argument("{}", problem);
    // The value was meant for NCCL, which accepts more values and may run in this process too.
    settings.warn(text("{}, so ccl ignores it", problem));
  }
  return std::nullopt;
}

/// Applies the rules of precedence. It does no I/O and keeps no state.
inline Result<Settings> merge_settings(const Config& given, const Variables& environment,
                                       const SettingsFiles& files) {
  Settings settings{.config = given, .warnings = files.warnings};
  std::vector<const Variables*> sources{&environment};
  for (const Variables& file : files.files) sources.push_back(&file);

  Config scratch;
  for (const Setting& row : settings_table) {
    if (const std::optional<std::string> value = row.show(given)) {
      // A field is checked by parsing its text, so that each rule is written only once.
      const bool is_list = row.type == &algorithm_setting_type && !given.algo;
      const std::string source = text("Config::{}", is_list ? "algo_list" : row.field);
      // Only the secret is not shown as it is. The other fields take the parser's spelling.
      const bool is_masked = row.type == &setting_type<SecretValue>;
      if (!row.assign(is_masked ? scratch : settings.config, trimmed(*value))) {
        return invalid_argument("{} is {}; expected {}", source, *value, row.type->accepted);
      }
      settings.origins.push_back({variable_name(row.field), *value, source});
    } else if (MaybeError error = look_up_setting(row, sources, settings)) {
      return *error;
    }
  }
  if (AlgorithmRules{settings.config}.has_empty_list()) {
    settings.warn(text("{} gives a call only algorithms that ccl lacks, so ccl chooses for it",
                       excerpt(*settings.config.algo_list)));
  }
  for (const Variables* source : sources) warn_of_misspellings(*source, settings);
  return settings;
}

/// Returns whether a name that starts with NCCL_ says something about how NCCL runs. Images and
/// build scripts use the prefix for versions and paths, and PyTorch has used it for its own
/// settings.
[[gnu::cold]] inline bool changes_nccl_behaviour(std::string_view name) {
  for (const char* part :
       {"_VERSION", "_HOME", "_ROOT", "_DIR", "_PATH", "_LIBRARY", "_PACKAGE", "_CONF_FILE",
        "_ASYNC_ERROR_HANDLING", "_BLOCKING_WAIT", "_DESYNC_DEBUG", "_ENABLE_TIMING"}) {
    if (name.ends_with(part)) return false;
  }
  return !name.starts_with("NCCL_DEBUG_");
}

/// Returns a warning that lists the NCCL_ settings that ccl does not read, or an empty string.
[[gnu::cold]] inline std::string unread_nccl_settings(const Variables& environment,
                                                      const SettingsFiles& files) {
  std::string list;
  const auto add = [&list](const Variables& source) {
    constexpr std::size_t max_length = 2000;
    for (const Variable& entry : source.entries) {
      const std::string& name = entry.name;
      bool is_listed = name.starts_with("NCCL_") && !trimmed(entry.value).empty() &&
                       changes_nccl_behaviour(name) && list.size() < max_length &&
                       (list + ',').find(name + ',') == std::string::npos;
      for (const Setting& row : settings_table) {
        is_listed =
            is_listed && (row.in_nccl == InNccl::no || name.substr(1) != variable_name(row.field));
      }
      if (is_listed) append_listed(list, name);
    }
  };
  add(environment);
  for (const Variables& file : files.files) add(file);
  return list.empty() ? list : "ccl does not read these settings of NCCL: " + list;
}

/// NCCL ignores a topology file that it cannot read, and machine images rely on that. It also looks
/// in a fixed place, where some virtual machines publish theirs.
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

/// Returns the settings files, which are read only once. The timeout for reading them can come only
/// from the Config or the environment.
inline const Result<SettingsFiles>& settings_files(const Config& given,
                                                   const Variables& environment) {
  static const Result<SettingsFiles> files = read_settings_files(
      settings_paths(environment),
      given.timeout.value_or(
          DurationValue::parse(environment.value_of("CCL_TIMEOUT")).value_or(default_timeout)));
  return files;
}

/// Merges `given` with the current environment and the settings files.
inline Result<Settings> load_settings(const Config& given) {
#if defined(CCL_NO_ENV)
  return merge_settings(given, {}, {});
#else
  const Variables environment = read_environment();
  const Result<SettingsFiles>& files = settings_files(given, environment);
  if (!files) return files.error();
  Result<Settings> settings = merge_settings(given, environment, *files);
  if (!settings) return settings;
  apply_nccl_topology_rules(*settings);
  // The list is made once, before a plugin adds settings that the user never gave.
  static const std::string unread = unread_nccl_settings(environment, *files);
  if (!unread.empty()) settings->warn(unread);
  return settings;
#endif
}

/// Checks `given`, fills its unset fields from the environment and the files, and logs the
/// warnings. Fields that are found nowhere stay unset.
inline Result<Config> resolve_settings(const Config& given) {
  Result<Settings> settings = load_settings(given);
  if (!settings) return settings.error();
  if (!settings->warnings.empty()) {
    // If the log cannot be opened at once, the communicator reports that when it opens it.
    Config no_wait = settings->config;
    no_wait.timeout = std::chrono::milliseconds{1};
    if (const Result<Log> log = Log::open(no_wait, -1)) {
      for (const std::string& warning : settings->warnings) log->warn_once(warning);
    }
  }
  return std::move(settings->config);
}

}  // namespace ccl::inline v1::detail
