#pragma once

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

namespace ccl::testing {

/// Sets a variable, or unsets it given `std::nullopt`, until the end of the scope. No other thread
/// may be reading the environment at either moment.
class ScopedVariable {
 public:
  ScopedVariable(std::string name, const std::optional<std::string>& value)
      : name_{std::move(name)} {
    if (const char* before = std::getenv(name_.c_str())) before_ = before;
    assign(value);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { assign(before_); }

 private:
  void assign(const std::optional<std::string>& value) const {
    if (value) {
      ::setenv(name_.c_str(), value->c_str(), 1);
    } else {
      ::unsetenv(name_.c_str());
    }
  }

  std::string name_;
  std::optional<std::string> before_;
};

/// A new directory, removed with its contents at the end of the scope.
class TemporaryDirectory {
 public:
  TemporaryDirectory() : path_{std::filesystem::temp_directory_path() / "ccl-test-XXXXXX"} {
    if (::mkdtemp(path_.data()) == nullptr) {
      throw std::system_error{errno, std::generic_category(), path_};
    }
  }
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::string path(const std::string& name) const { return path_ + "/" + name; }

  /// Returns the file's path.
  std::string write(const std::string& name, std::string_view contents) const {
    std::ofstream{path(name), std::ios::binary} << contents;
    return path(name);
  }

  /// Empty if there is no such file.
  [[nodiscard]] std::string read(const std::string& name) const {
    std::ostringstream contents;
    contents << std::ifstream{path(name), std::ios::binary}.rdbuf();
    return contents.str();
  }

 private:
  std::string path_;
};

}  // namespace ccl::testing
