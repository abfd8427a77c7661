// ccl-info: shows a machine, and how ccl would route a job on it.

#include <fmt/core.h>

#include <optional>
#include <string>
#include <vector>

#include "drawing.hpp"
#include "json_report.hpp"
#include "text_report.hpp"

namespace {

using namespace info;

struct Options {
  Question question;
  std::optional<std::string> svg;
  std::optional<std::string> xml;
  bool json = false;
  bool config = false;
  bool help = false;
};

std::vector<bench::Flag> flags_of(Options& options) {
  using bench::parse_int;
  Question& question = options.question;
  return {{"", "--topo", "FILE", "show this topology file, and not this machine",
           [&](auto path) { question.file = path; }},
          {"", "--nodes", "N", "plan for N such machines",
           [&](auto words) { question.nodes = parse_int(words, 1); }},
          {"", "--ranks", "N", "plan for N ranks a node on host memory, and not one a GPU",
           [&](auto words) { question.host_ranks = parse_int(words, 1, 1024); }},
          {"", "--svg", "FILE", "draw the machine with its first ring",
           [&](auto path) { options.svg = path; }},
          {"", "--xml", "FILE", "write the machine as a topology file",
           [&](auto path) { options.xml = path; }},
          {"", "--json", "", "print JSON", [&](auto) { options.json = true; }},
          {"", "--config", "", "print each setting, its value and where it came from",
           [&](auto) { options.config = true; }},
          {"-h", "--help", "", "print this", [&](auto) { options.help = true; }}};
}

void save(const std::string& path, const std::string& contents) {
  if (const ccl::MaybeError error = write_file(path, contents))
    throw bench::UsageError{error->what()};
}

int run(bench::Arguments arguments) {
  Options options;
  const std::vector<bench::Flag> flags = flags_of(options);
  if (const auto rest = bench::parse_flags(arguments, flags); !rest.empty()) {
    throw bench::UsageError{
        text("unexpected argument {}; a file goes after --topo", excerpt(rest.front()))};
  }
  if (options.help) {
    fmt::print("usage: ccl-info [FLAGS]\n{}\n", bench::describe_flags(flags));
    return 0;
  }
  const Settings settings = value_of(load_settings({}));
  if (options.config) {
    options.json ? JsonReport::print(settings) : print_settings(settings);
    return 0;
  }
  const Subject subject{options.question, settings.config};
  if (options.svg) save(*options.svg, Drawing::of(subject));
  if (!options.xml) options.xml = settings.config.topo_dump_file;
  if (options.xml) save(*options.xml, write_xml(subject.description));
  options.json ? JsonReport::print(subject) : TextReport::print(subject);
  return 0;
}

}  // namespace

int main(int argc, char** argv) { return bench::run_main(argc, argv, run); }
