#pragma once

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <cstddef>

#include "run_main.hpp"

// What the benchmarks' command lines share. CLI11 is slow to compile, so each program includes this
// header in one source file only.
namespace bench {

/// Turns a size such as 32K into bytes. K, M and G are powers of 1024. The upper limit lets callers
/// add and scale sizes without overflow.
inline CLI::Validator size_in_bytes() {
  return CLI::AsSizeValue{false} & CLI::Range{std::size_t{0}, std::size_t{1} << 48};
}

inline CLI::Validator at_least(int min) { return CLI::Range{min, 1 << 30}; }

/// Returns false if the arguments asked for the help, which it has then printed.
inline bool parse_flags(CLI::App& app, Arguments arguments) {
  try {
    app.parse(static_cast<int>(arguments.size()), arguments.data());
    return true;
  } catch (const CLI::CallForHelp&) {
    fmt::print("{}", app.help());
    return false;
  } catch (const CLI::ParseError& error) {
    throw UsageError{error.what()};
  }
}

}  // namespace bench
