#include "plan.hpp"

#include <string>

#include "../common/flags.hpp"
#include "task.hpp"

namespace bench {
namespace {

/// Removes `suffix` if it is there.
bool take_suffix(std::string_view& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.remove_suffix(suffix.size());
  return true;
}

Workload parse_workload(const std::string& name) {
  std::string_view rest = name;
  const bool async = name == "sendrecv+async" && take_suffix(rest, "+async");
  const bool bfloat16 = take_suffix(rest, "+bf16");
  const bool graph = take_suffix(rest, "+graph");
  const auto found = std::ranges::find(collectives, rest, &Collective::name);
  if (found == collectives.end() || rest.ends_with("_v") || (bfloat16 && !found->reduces)) {
    throw UsageError{"'" + name + "' is not compared"};
  }
  return {name, *found, graph, bfloat16, async};
}

Message parse_message(const std::string& text) {
  Message message;
  const std::size_t at = text.find('@');
  std::string size = text.substr(0, at);
  if (size_in_bytes()(size).empty()) message.bytes = std::stoull(size);
  if (message.bytes == 0 || message.bytes % sizeof(float) != 0 ||
      message.bytes > std::size_t{4} << 30) {
    throw UsageError{"'" + text + "' is not a multiple of 4 bytes, up to 4G"};
  }
  if (at == std::string::npos) return message;
  std::string offset = text.substr(at + 1);
  if (const std::string error = CLI::Range{0, 1024}(offset); !error.empty())
    throw UsageError{error};
  message.offset = std::stoull(offset);
  return message;
}

/// Adds the flags that every program takes to `app`, and parses. `libraries` are the program's
/// peers.
std::optional<Plan> parse_plan(CLI::App& app, Arguments arguments,
                               std::vector<std::string> libraries) {
  libraries.insert(libraries.end(), {"ccl", "latency", "copy"});
  for (const auto& forced : forced_algorithms) libraries.emplace_back(forced.first);
  Plan plan;
  std::vector<std::string> workloads;
  std::vector<std::string> sizes;
  auto timeout = plan.timeout.count();
  app.description("ccl-compare runs this program.")->require_option();
  app.add_option("--workloads", workloads, "COLLECTIVE[+graph][+bf16] or sendrecv+async,...")
      ->delimiter(',');
  app.add_option("--sizes", sizes, "BYTES[@OFFSET],...")->delimiter(',');
  app.add_option("--libraries", plan.libraries, "the libraries that take turns")
      ->delimiter(',')
      ->check(CLI::IsMember{libraries});
  app.add_option("--rounds", plan.rounds, "counted rounds")->check(at_least(1));
  app.add_option("--calls", plan.max_calls, "most calls in a round")->check(at_least(4));
  app.add_option("--timeout", timeout, "seconds that any one stage may take")->check(at_least(1));
  app.add_flag("--together", plan.together, "the sizes take turns too");
  app.add_flag("--memory", plan.memory, "report memory, not times");
  if (!parse_flags(app, arguments)) return std::nullopt;
  for (const std::string& name : workloads) plan.workloads.push_back(parse_workload(name));
  for (const std::string& size : sizes) plan.messages.push_back(parse_message(size));
  plan.timeout = std::chrono::seconds{timeout};
  return plan;
}

}  // namespace

std::size_t Plan::capacity(int ranks) const {
  std::size_t bytes = min_part * static_cast<std::size_t>(ranks);
  for (const Message& message : messages) {
    bytes = std::max(bytes, message.bytes + output_offset(message) * sizeof(float));
  }
  return bytes;
}

std::optional<Plan> parse_host_plan(Arguments arguments) {
  CLI::App app;
  return parse_plan(app, arguments, {"mpi", "gloo"});
}

std::optional<DeviceOptions> parse_device_options(Arguments arguments) {
  DeviceOptions options;
  CLI::App app;
  app.add_option("--ranks", options.ranks, "threads, spread over the GPUs")
      ->check(CLI::Range{1, 128});
  app.add_option("--nodes", options.nodes, "hosts that the ranks pretend to be on")
      ->check(CLI::Range{1, 128});
  app.add_option("--max-ctas", options.max_ctas, "blocks a rank, for both libraries")
      ->check(at_least(1));
  app.add_option("--nccl", options.nccl_path, "the libnccl.so.2 to load");
  app.add_flag("--start-up", options.start_up, "time only the joining, of one library");
  app.add_flag("--describe", options.describe, "only say what this machine has");
  const std::optional<Plan> plan = parse_plan(app, arguments, {"nccl", "windows"});
  if (!plan) return std::nullopt;
  if (std::ranges::any_of(plan->workloads, &Workload::async))
    throw UsageError{"+async needs host memory"};
  options.plan = *plan;
  return options;
}

}  // namespace bench
