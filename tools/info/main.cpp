// ccl-info: shows a machine and how ccl would route a job on it, or tests a cluster.

#include <fmt/core.h>

#include <string>

#include "check/check.hpp"
#include "drawing.hpp"
#include "json_report.hpp"
#include "options.hpp"
#include "text_report.hpp"

namespace {

using namespace info;

void save(const std::string& path, const std::string& contents) {
  if (const ccl::MaybeError error = write_file(path, contents)) throw UsageError{error->what()};
}

void run(const Options& options) {
  const Settings settings = value_of(load_settings({}));
  if (options.config)
    return options.json ? print_json(to_json(settings)) : print_settings(settings);

  const JobPlan job{options, settings.config};
  if (options.svg) save(*options.svg, Drawing::of(job));
  if (const auto xml = options.xml ? options.xml : settings.config.topo_dump_file) {
    save(*xml, write_xml(job.description));
  }
  options.json ? print_json(to_json(job)) : TextReport::print(job);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const auto options = parse_options(argc, argv);
    if (options && options->check) return Check::run(options->json);
    if (options) run(*options);
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "ccl-info: {}\n", error.what());
    return dynamic_cast<const UsageError*>(&error) != nullptr ? 2 : 1;
  }
}
