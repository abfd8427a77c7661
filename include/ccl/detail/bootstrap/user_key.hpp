#pragma once

#include <pwd.h>

#include "../os/file.hpp"
#include "../os/random.hpp"
#include "../settings/environment.hpp"
#include "id_bytes.hpp"

// The file ~/.ccl.key holds a secret that one user's ranks share on all hosts that mount that home.

namespace ccl::inline v1::detail {

[[gnu::cold]] inline Result<std::string> user_key_path(const Variables& environment) {
  std::string_view home = environment.value_of("HOME");
  std::array<char, 4096> buffer{};
  if (home.empty()) {
    passwd entry{};
    passwd* found = nullptr;
    (void)::getpwuid_r(::geteuid(), &entry, buffer.data(), buffer.size(), &found);
    if (found == nullptr) return invalid_argument("HOME is not set");
    home = entry.pw_dir;
  }
  return text("{}/.ccl.key", home);
}

/// Ranks on many hosts may race here. Each writes a temporary file and links it into place, so the
/// key appears complete and the first one wins.
[[gnu::cold]] inline MaybeError create_user_key(const std::string& path) {
  const Result<Key> key = random_key();
  const Result<Key> suffix = random_key();
  if (!key || !suffix) return (key ? suffix : key).error();
  const std::string temporary = text("{}.{}", path, (*suffix)[0]);
  const Descriptor file = open_path(temporary, O_WRONLY | O_CREAT | O_EXCL, 0600);
  if (!file) return system_error(errno, "cannot create {}", path);
  int cause = write_all(file.get(), hex_digits_of(std::as_bytes(std::span{*key})) += '\n', {});
  if (cause == 0 && (::fsync(file.get()) != 0 || ::link(temporary.c_str(), path.c_str()) != 0)) {
    cause = errno;
  }
  (void)::unlink(temporary.c_str());
  if (cause == 0 || cause == EEXIST) return {};
  return system_error(cause, "cannot create {}", path);
}

[[gnu::cold]] inline Result<std::string> read_user_key(const std::string& path, bool may_create) {
  Descriptor file = open_path(path, O_RDONLY);
  if (!file && errno == ENOENT && may_create) {
    if (const MaybeError error = create_user_key(path)) return *error;
    file = open_path(path, O_RDONLY);
  }
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0) {
    return system_error(errno, "cannot read {}", path);
  }
  if (!S_ISREG(status.st_mode)) return invalid_argument("{} is not a regular file", path);
  if (status.st_uid != ::geteuid()) return invalid_argument("{} belongs to another user", path);
  if ((status.st_mode & 077U) != 0) {
    return invalid_argument("{} is open to other users (its mode must be 600)", path);
  }
  constexpr std::size_t shortest = 16;
  std::array<char, 1024> contents{};
  const ssize_t size = ::read(file.get(), contents.data(), contents.size());
  if (size < 0) return system_error(errno, "cannot read {}", path);
  const std::string_view key = trimmed({contents.data(), static_cast<std::size_t>(size)});
  if (key.size() < shortest) return invalid_argument("{} has under {} characters", path, shortest);
  return std::string{key};
}

}  // namespace ccl::inline v1::detail
