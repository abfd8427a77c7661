#pragma once

#include <unistd.h>

#include <vector>

#include "../util/strings.hpp"
#include "../util/text.hpp"

namespace ccl::inline v1::detail {

struct Variable {
  std::string name;
  std::string value;
  int line = 0;
};

/// The `NAME=value` pairs of one source: the environment, or a settings file.
struct Variables {
  std::vector<Variable> entries{};
  /// The path is empty for the environment.
  std::string path{};

  /// Adds a `NAME=value`, and ignores any other text.
  void add(std::string_view pair) {
    const std::size_t equals = pair.find('=');
    if (equals == std::string_view::npos) return;
    entries.push_back({std::string{pair.substr(0, equals)}, std::string{pair.substr(equals + 1)}});
  }

  /// Returns the first variable of that name, or null. A blank one counts as unset.
  [[nodiscard]] const Variable* find(std::string_view name) const {
    for (const Variable& entry : entries) {
      if (entry.name == name && !trimmed(entry.value).empty()) return &entry;
    }
    return nullptr;
  }

  /// Returns an empty string if the variable is unset. The value is trimmed, because a script saved
  /// with CRLF leaves a CR on every value.
  [[nodiscard]] std::string_view value_of(std::string_view name) const {
    const Variable* entry = find(name);
    return entry == nullptr ? std::string_view{} : trimmed(entry->value);
  }

  /// Returns "CCL_ALGO in the environment" or "CCL_ALGO at /etc/ccl.conf:3".
  [[nodiscard]] std::string source_of(const Variable& entry) const {
    return path.empty() ? text("{} in the environment", entry.name)
                        : text("{} at {}:{}", entry.name, path, entry.line);
  }
};

/// Copies the current environment. No other code reads it.
inline Variables read_environment() {
  Variables environment;
#if !defined(CCL_NO_ENV)
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    environment.add(*entry);
  }
#endif
  return environment;
}

}  // namespace ccl::inline v1::detail
