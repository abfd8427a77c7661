#pragma once

#include <span>

#include "../os/file.hpp"
#include "encoding.hpp"
#include "environment.hpp"

namespace ccl::inline v1::detail {

inline constexpr std::size_t max_settings_file_bytes = std::size_t{16} << 20U;

/// NCCL skips lines that it cannot parse, so such lines are no error in its files.
enum class FileOwner { ccl, nccl };

/// Parses the text after the `=`, and removes its quotes and its comment.
inline Result<std::string_view> parse_file_value(std::string_view input) {
  const std::string_view value = trimmed(input);
  if (value.starts_with('"') || value.starts_with('\'')) {
    const std::size_t close = value.find(value.front(), 1);
    if (close == std::string_view::npos) return invalid_argument("the quote is not closed");
    const std::string_view rest = trimmed(value.substr(close + 1));
    if (!rest.empty() && rest.front() != '#') {
      return invalid_argument("only a comment may follow the closing quote");
    }
    return value.substr(1, close - 1);
  }
  // As in a shell, `#` inside a word is part of it.
  std::size_t end = 0;
  while (end < input.size() && (end == 0 || input[end] != '#' || !is_blank(input[end - 1]))) ++end;
  return trimmed(input.substr(0, end));
}

/// Parses one line. Errors never quote the line, since it may hold the secret.
inline Result<Variable> parse_assignment(std::string_view line, int number) {
  const std::size_t equals = line.find('=');
  const std::string before = upper_case(trimmed(line.substr(0, equals)));
  std::string_view name = before;
  constexpr std::string_view keyword = "EXPORT";
  if (name.starts_with(keyword) && name.size() > keyword.size() && is_blank(name[keyword.size()])) {
    name = trimmed(name.substr(keyword.size()));
  }
  if (equals == std::string_view::npos || name.empty() ||
      name.find_first_not_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.") != std::string_view::npos ||
      line.find('\0') != std::string_view::npos) {
    return invalid_argument("expected NAME=value, or a comment that starts with #");
  }
  const Result<std::string_view> value = parse_file_value(line.substr(equals + 1));
  if (!value) return value.error();
  return Variable{std::string{name}, std::string{*value}, number};
}

/// Removes the first line from `rest` and returns it. LF, CRLF and CR all end a line.
inline std::string_view take_line(std::string_view& rest) {
  std::size_t end = 0;
  while (end < rest.size() && rest[end] != '\n' && rest[end] != '\r') ++end;
  const std::string_view line = rest.substr(0, end);
  rest.remove_prefix(end);
  if (rest.starts_with('\r')) rest.remove_prefix(1);
  if (rest.starts_with('\n')) rest.remove_prefix(1);
  return line;
}

/// `path` is only for messages.
inline Result<Variables> parse_settings_file(std::string_view contents, const std::string& path,
                                             FileOwner owner = FileOwner::ccl) {
  if (contents.size() > max_settings_file_bytes) {
    int number = 0;
    for (auto rest = contents.substr(0, max_settings_file_bytes + 1); !rest.empty(); ++number) {
      take_line(rest);
    }
    return invalid_argument("{}:{}: a settings file may have at most 16 MiB", path, number);
  }
  Variables file{.path = path};
  const Result<std::string> decoded = to_utf8(contents, path);
  if (!decoded) return decoded.error();
  std::string_view rest = *decoded;
  for (int number = 1; !rest.empty(); ++number) {
    const std::string_view line = trimmed(take_line(rest));
    if (line.empty() || line.front() == '#' || line.front() == ';') continue;
    Result<Variable> entry = parse_assignment(line, number);
    if (entry) {
      file.entries.push_back(std::move(*entry));
    } else if (owner == FileOwner::ccl) {
      return invalid_argument("{}:{}: {}", path, number, entry.error().what());
    }
  }
  return file;
}

struct SettingsPath {
  std::string path;
  FileOwner owner = FileOwner::ccl;
  /// True if CCL_CONF_FILE names the file, so that the user expects it to be read.
  bool requested = false;
};

/// Returns the files to read, in order of precedence. A user's file has no path if HOME is unset.
inline std::array<SettingsPath, 4> settings_paths(const Variables& environment) {
  const auto user_file = [&](std::string_view variable, std::string_view name) {
    const std::string_view named = environment.value_of(variable);
    const std::string_view home = environment.value_of("HOME");
    return named.empty() && !home.empty() ? text("{}/{}", home, name) : std::string{named};
  };
  const bool requested = environment.find("CCL_CONF_FILE") != nullptr;
  return {{{user_file("CCL_CONF_FILE", ".ccl.conf"), FileOwner::ccl, requested},
           {"/etc/ccl.conf"},
           {user_file("NCCL_CONF_FILE", ".nccl.conf"), FileOwner::nccl},
           {"/etc/nccl.conf", FileOwner::nccl}}};
}

struct SettingsFiles {
  /// The files are in order of precedence.
  std::vector<Variables> files{};
  std::vector<std::string> warnings{};
};

inline Result<SettingsFiles> read_settings_files(
    std::span<const SettingsPath> paths, std::chrono::milliseconds timeout = default_timeout) {
  const Clock::time_point deadline = deadline_after(timeout);
  SettingsFiles found;
  for (const SettingsPath& entry : paths) {
    std::string contents;
    if (const int cause = read_file(entry.path, max_settings_file_bytes + 1, contents, deadline)) {
      const bool absent = cause == ENOENT || cause == ENOTDIR;
      const Error error = file_error(cause, text("cannot read the settings file {}{}", entry.path,
                                                 entry.requested ? " (CCL_CONF_FILE)" : ""));
      if (entry.requested && !absent) return invalid_argument("{}", error.what());
      if (entry.requested || !absent) found.warnings.push_back(error.what());
      continue;
    }
    Result<Variables> file = parse_settings_file(contents, entry.path, entry.owner);
    if (!file) return file.error();
    found.files.push_back(std::move(*file));
  }
  return found;
}

}  // namespace ccl::inline v1::detail
