#include "plan.hpp"

#include <string>

#include "task.hpp"

namespace bench {
namespace {

/// Removes `suffix` if it is there.
bool take_suffix(std::string_view& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.remove_suffix(suffix.size());
  return true;
}

Workload parse_workload(std::string_view name) {
  std::string_view rest = name;
  const bool bfloat16 = take_suffix(rest, "+bf16");
  const bool graph = take_suffix(rest, "+graph");
  const auto found = std::ranges::find(collectives, rest, &Collective::name);
  if (found == collectives.end() || rest.ends_with("_v") || (bfloat16 && !found->reduces)) {
    throw UsageError{"'" + std::string{name} + "' is not compared"};
  }
  return {name, *found, graph, bfloat16};
}

Message parse_message(std::string_view text) {
  const std::size_t at = text.find('@');
  const std::size_t bytes = parse_size(text.substr(0, at));
  if (bytes == 0 || bytes % sizeof(float) != 0 || bytes > std::size_t{4} << 30) {
    throw UsageError{"'" + std::string{text} + "' is not a multiple of 4 bytes, up to 4G"};
  }
  if (at == std::string_view::npos) return {bytes};
  return {bytes, static_cast<std::size_t>(parse_int(text.substr(at + 1), 0, 1024))};
}

}  // namespace

std::size_t Plan::capacity(int ranks) const {
  std::size_t bytes = min_part * static_cast<std::size_t>(ranks);
  for (const Message& message : messages) {
    bytes = std::max(bytes, message.bytes + output_offset(message) * sizeof(float));
  }
  return bytes;
}

Plan parse_plan(Arguments arguments, std::vector<std::string_view> peers, std::vector<Flag> more) {
  Plan plan;
  peers.insert(peers.end(), {"ccl", "direct", "ring", "tree", "latency", "copy"});
  const auto add_workloads = [&](std::string_view list) {
    for (const std::string_view item : split_list(list))
      plan.workloads.push_back(parse_workload(item));
  };
  const auto add_messages = [&](std::string_view list) {
    for (const std::string_view item : split_list(list))
      plan.messages.push_back(parse_message(item));
  };
  const auto set_libraries = [&](std::string_view list) {
    plan.libraries = split_list(list);
    for (const std::string_view library : plan.libraries) parse_choice(library, peers);
  };
  more.insert(more.end(),
              {{"", "--workloads", "LIST", "COLLECTIVE[+graph][+bf16]", add_workloads},
               {"", "--sizes", "LIST", "BYTES[@OFFSET]", add_messages},
               {"", "--libraries", "LIST", "those that take turns", set_libraries},
               {"", "--rounds", "N", "counted rounds",
                [&](std::string_view text) { plan.rounds = parse_int(text, 1); }},
               {"", "--calls", "N", "most calls in a round",
                [&](std::string_view text) { plan.max_calls = parse_int(text, 4); }},
               {"", "--together", "", "the sizes take turns too",
                [&](std::string_view) { plan.together = true; }},
               {"", "--memory", "", "report memory, not times",
                [&](std::string_view) { plan.memory = true; }},
               {"", "--timeout", "SECONDS", "limit on any one stage", [&](std::string_view text) {
                  plan.timeout = std::chrono::seconds{parse_int(text, 1)};
                }}});
  if (arguments.empty() || !parse_flags(arguments, more).empty()) {
    throw UsageError{"ccl-compare runs this program. It takes\n" + describe_flags(more)};
  }
  return plan;
}

}  // namespace bench
