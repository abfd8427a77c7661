// ccl-status: shows what each rank of a running job is doing, and who holds the job up.

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <cmath>
#include <cstdio>
#include <stdexcept>
#include <thread>

#include "collector.hpp"
#include "output.hpp"

namespace {

using namespace status;

struct StatusOptions {
  int pid = 0;
  bool watch = false;
  bool json = false;
  double over = 0;
};

std::vector<Job> look(const StatusOptions& options, bool prints_notes) {
  const Discovery found = discover(options.pid);
  for (const std::string& note : found.notes) {
    if (prints_notes) fmt::print(stderr, "ccl-status: {}\n", note);
  }
  return Collector::collect(found.ranks);
}

/// Waits for the time of `--over`, and returns the jobs with only the waits of that time.
std::vector<Job> look_again(const StatusOptions& options, const std::vector<Job>& earlier) {
  const Clock::time_point start = Clock::now();
  std::this_thread::sleep_for(Seconds{options.over});
  std::vector<Job> jobs = look(options, false);
  for (Job& job : jobs) {
    const auto is_same = [&](const Job& other) { return other.communicator == job.communicator; };
    if (const Job* const before = find_in(earlier, is_same))
      job.subtract(*before, Clock::now() - start);
  }
  return jobs;
}

void show(const StatusOptions& options) {
  for (bool is_first = true;; is_first = false) {
    std::vector<Job> jobs = look(options, is_first);
    const bool looks_again = options.over > 0 && !jobs.empty();
    if (looks_again) jobs = look_again(options, jobs);
    sort_by_concern(jobs);
    const bool is_missing = jobs.empty() && options.pid != 0;
    const std::string missing = text("process {} is in no running job of this user", options.pid);
    // A process that is watched may be joining, or between two communicators.
    const bool fails = is_missing && (!options.watch || state_of(options.pid) == 'Z');
    if (options.json) {
      print_json(jobs);
    } else if (!fails) {
      if (!is_first) fmt::print("\n");
      is_missing ? fmt::print("P{}.\n", missing.substr(1)) : print_text(jobs);
    }
    if (std::fflush(stdout) != 0) throw ccl::Error{system_error(errno, "cannot write")};
    if (fails) throw std::runtime_error{missing};
    if (!options.watch) return;
    if (!looks_again) std::this_thread::sleep_for(std::chrono::seconds{1});
  }
}

int run_status(int argc, char** argv) {
  StatusOptions options;
  CLI::App app{"Shows what each rank of this user's jobs is doing, and who holds a job up.",
               "ccl-status"};
  app.add_option("PID", options.pid, "show only the jobs of this process or of its children")
      ->option_text(" ")
      ->check(CLI::Range{1, INT_MAX});
  app.add_flag("--watch", options.watch, "repeat every second");
  app.add_flag("--json", options.json, "print JSON, one line for each report");
  app.add_option("--over", options.over, "count only the waits of the next SECONDS")
      ->option_text("SECONDS")
      ->check(CLI::Range{0.01, 86400.0});
  try {
    app.parse(argc, argv);
    if (std::isnan(options.over)) throw CLI::ValidationError{"--over", "it must be a number"};
  } catch (const CLI::CallForHelp&) {
    fmt::print("{}", app.help());
    return 0;
  } catch (const CLI::ParseError& error) {
    fmt::print(stderr, "ccl-status: {}\n", escaped(error.what()));
    return 2;
  }
  show(options);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run_status(argc, argv);
  } catch (const std::exception& error) {
    fmt::print(stderr, "ccl-status: {}\n", error.what());
    return 1;
  }
}
