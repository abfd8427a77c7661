#include "plan.hpp"

#include <charconv>
#include <string>

#include "../common/flags.hpp"
#include "task.hpp"

namespace bench {
namespace {

using CLI::detail::split;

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

/// The norm kernel beside NCCL has a warp for each 256 elements, and takes only aligned rows.
void check_rows(const Workload& workload) {
  const unsigned length = workload.row_length;
  if (length % 256 != 0 || length > max_row_length)
    throw UsageError{"the rows of '" + workload.name + "' are not a multiple of 256, up to 8192"};
  for (const Message& message : workload.messages) {
    if (message.bytes % (std::size_t{2} * length) != 0 || message.offset != 0)
      throw UsageError{"'" + workload.name + "' takes only whole rows, with no offset"};
  }
}

/// `text` may end in sizes of its own, as in `all_reduce=1K/1M`.
Workload parse_workload(const std::string& text, std::vector<std::string> sizes) {
  const std::size_t equals = text.find('=');
  if (equals != std::string::npos) sizes = split(text.substr(equals + 1), '/');
  const std::string name = text.substr(0, equals);
  const std::vector<std::string> words = split(name, '+');
  const auto unknown = [&] { return UsageError{"'" + name + "' is not compared"}; };
  const auto found = std::ranges::find(collectives, words.front(), &Collective::name);
  const bool has_device_counts = name == "all_to_all_v+device";
  if (found == collectives.end() || (words.front().ends_with("_v") && !has_device_counts))
    throw unknown();
  Workload workload{name, *found};
  for (const std::string& word : std::span{words}.subspan(1)) {
    int number = 0;
    const char* unit = std::from_chars(word.data(), word.data() + word.size(), number).ptr;
    if (word == "graph") {
      workload.graph = true;
    } else if (word == "gemm") {
      workload.gemm = true;
    } else if (word == "bf16" && found->reduces) {
      workload.bfloat16 = true;
    } else if (word == "async" && name == "sendrecv+async") {
      workload.async = true;
    } else if (number > 0 && unit == std::string_view{"blocks"}) {
      workload.ctas = number;
    } else if (number > 0 && unit == std::string_view{"norm"} && workload.bfloat16 &&
               found->kind == Kind::all_reduce) {
      workload.row_length = static_cast<unsigned>(number);
    } else if (name == "all_reduce+rank" || name == "all_reduce+pairwise") {
      workload.order = word == "rank" ? ccl::Order::rank : ccl::Order::pairwise;
    } else if (!has_device_counts) {
      throw unknown();
    }
  }
  for (const std::string& size : sizes) workload.messages.push_back(parse_message(size));
  if (workload.row_length != 0) check_rows(workload);
  return workload;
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
  app.add_option(
         "--workloads", workloads,
         "COLLECTIVE[+graph][+bf16[+Nnorm]][+gemm][+Nblocks][=SIZE/SIZE...] or sendrecv+async, "
         "all_reduce+rank, all_reduce+pairwise, all_to_all_v+device,...")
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
  for (const std::string& text : workloads) plan.workloads.push_back(parse_workload(text, sizes));
  plan.timeout = std::chrono::seconds{timeout};
  return plan;
}

}  // namespace

std::size_t Plan::capacity(int ranks) const {
  std::size_t bytes = min_part * static_cast<std::size_t>(ranks);
  for (const Workload& workload : workloads) {
    for (const Message& message : workload.messages)
      bytes = std::max(bytes, message.bytes + output_offset(message) * sizeof(float));
  }
  return bytes;
}

std::optional<Plan> parse_host_plan(Arguments arguments) {
  CLI::App app;
  std::optional<Plan> plan = parse_plan(app, arguments, {"mpi", "gloo"});
  const auto needs_device = [](const Workload& workload) {
    return workload.order || workload.row_length != 0 ||
           workload.collective.kind == Kind::all_to_all_v;
  };
  if (plan && std::ranges::any_of(plan->workloads, needs_device))
    throw UsageError{"+rank, +pairwise, +Nnorm and +device need device memory"};
  return plan;
}

std::optional<DeviceOptions> parse_device_options(Arguments arguments) {
  DeviceOptions options;
  CLI::App app;
  app.add_option("--ranks", options.ranks, "they are spread over the GPUs")
      ->check(CLI::Range{1, DeviceOptions::max_ranks});
  app.add_flag("--processes", options.processes, "a rank is a process, and not a thread");
  std::size_t round_bytes = Plan{}.round_bytes;
  app.add_option("--round-bytes", round_bytes, "what the calls of a round add up to")
      ->transform(size_in_bytes());
  app.add_option("--nodes", options.nodes, "hosts that the ranks pretend to be on")
      ->check(CLI::Range{1, 128});
  app.add_option("--max-ctas", options.max_ctas, "blocks a rank, for both libraries")
      ->check(at_least(1));
  app.add_option("--nccl", options.nccl_path, "the libnccl.so.2 to load");
  app.add_flag("--start-up", options.start_up, "time only the joining, of one library");
  app.add_flag("--describe", options.describe, "only say what this machine has");
  const std::optional<Plan> plan =
      parse_plan(app, arguments, {"nccl", "windows", "pinned", "default", "gemm"});
  if (!plan) return std::nullopt;
  if (std::ranges::any_of(plan->workloads, &Workload::async))
    throw UsageError{"+async needs host memory"};
  options.plan = *plan;
  options.plan.round_bytes = round_bytes;
  return options;
}

}  // namespace bench
