#include "options.hpp"

#include <fmt/core.h>

#include <CLI/CLI.hpp>

std::optional<info::Options> info::parse_options(int argc, char** argv) {
  Options options;
  CLI::App app{"Shows a machine and how ccl would route a job on it, or tests a cluster.",
               "ccl-info"};
  app.option_defaults()->take_last();
  app.add_option("--topo", options.topo, "show this topology file, and not this machine")
      ->option_text("FILE");
  app.add_option("--nodes", options.nodes, "plan for N such machines")
      ->option_text("N")
      ->check(CLI::Range{1, 1 << 30});
  app.add_option("--ranks", options.host_ranks,
                 "plan for N ranks a node on host memory, and not one a GPU")
      ->option_text("N")
      ->check(CLI::Range{1, 1024});
  app.add_option("--svg", options.svg, "draw the machine with its first ring")->option_text("FILE");
  app.add_option("--xml", options.xml, "write the machine as a topology file")->option_text("FILE");
  app.add_flag("--json", options.json, "print JSON");
  app.add_flag("--config", options.config, "print each setting, its value and where it came from");
  app.add_flag("--check", options.check, "test the cluster; start it as you would start a job")
      ->excludes("--topo", "--nodes", "--ranks", "--svg", "--xml", "--config");
  try {
    app.parse(argc, argv);
    return options;
  } catch (const CLI::CallForHelp&) {
    fmt::print("{}", app.help());
    return std::nullopt;
  } catch (const CLI::ExtrasError& error) {
    const bool is_flag = app.remaining().front().starts_with('-');
    throw UsageError{
        fmt::format("{}{}", error.what(), is_flag ? "" : "; a file goes after --topo")};
  } catch (const CLI::ParseError& error) {
    throw UsageError{error.what()};
  }
}
