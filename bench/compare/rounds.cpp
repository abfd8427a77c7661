#include "rounds.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>

namespace bench {
namespace {

void print_line(const nlohmann::json& record) {
  fmt::print("{}\n", record.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  (void)std::fflush(stdout);
}

/// Returns the times in microseconds, indexed by turn and then by round.
std::vector<std::vector<double>> take_turns(const std::vector<Turn>& turns, int rounds,
                                            const Workload& workload, Watchdog& watchdog) {
  std::vector<std::vector<double>> microseconds(turns.size());
  std::uint32_t seed = 0;
  for (int round = 0; round <= rounds; ++round) {
    for (std::size_t step = 0; step < turns.size(); ++step) {
      const std::size_t turn = (step + static_cast<std::size_t>(round)) % turns.size();
      watchdog.enter(fmt::format("{}, {}, {} bytes, round {}", turns[turn].library, workload.name,
                                 turns[turn].message.bytes, round));
      const double seconds = turns[turn].round(++seed);
      if (round > 0) microseconds[turn].push_back(seconds * 1e6);
    }
  }
  return microseconds;
}

/// Divides the messages into groups. The messages of one group take turns in each round.
std::vector<std::vector<Message>> groups_of(const Plan& plan, const Workload& workload) {
  if (workload.collective.kind == Kind::barrier) return {{Message{}}};
  if (plan.together) return {workload.messages};
  std::vector<std::vector<Message>> groups;
  groups.reserve(workload.messages.size());
  for (const Message& message : workload.messages) groups.push_back({message});
  return groups;
}

}  // namespace

void run_rounds(const Plan& plan, Comparison& comparison, Watchdog& watchdog, bool reports) {
  for (const Workload& workload : plan.workloads) {
    if (reports) print_beginning(workload.name);
    for (const std::vector<Message>& group : groups_of(plan, workload)) {
      std::vector<Turn> turns;
      for (const Message& message : group) {
        watchdog.enter(fmt::format("preparing {}, {} bytes", workload.name, message.bytes));
        std::ranges::move(comparison.turns(workload, message), std::back_inserter(turns));
      }
      auto samples = take_turns(turns, plan.memory ? 0 : plan.rounds, workload, watchdog);
      if (plan.memory) samples.assign(turns.size(), {comparison.memory_bytes() / (1 << 20)});
      for (std::size_t turn = 0; reports && turn < turns.size(); ++turn) {
        print_samples(turns[turn].library, turns[turn].message, samples[turn]);
      }
    }
  }
}

int calls_per_round(std::size_t bytes, std::size_t budget, int min_calls, int max_calls) {
  return static_cast<int>(std::clamp(budget / std::max(bytes, std::size_t{1}),
                                     static_cast<std::size_t>(min_calls),
                                     static_cast<std::size_t>(max_calls)));
}

void require_correct(std::uint64_t wrong, std::string_view library, int rank, std::size_t bytes) {
  if (wrong == 0) return;
  fail_now(
      fmt::format("{} gave rank {} {} wrong elements in {} bytes", library, rank, wrong, bytes));
}

void print_fact(std::string_view name, std::string_view value) {
  print_line({{"fact", name}, {"value", value}});
}

void print_beginning(std::string_view workload) { print_line({{"begin", workload}}); }

void print_samples(std::string_view library, const Message& message,
                   const std::vector<double>& samples) {
  print_line({{"library", library},
              {"size", message.bytes},
              {"offset", message.offset},
              {"samples", samples}});
}

}  // namespace bench
