#include "rounds.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace bench {
namespace {

std::vector<std::size_t> parse_sizes(std::string_view list) {
  std::vector<std::size_t> sizes;
  for (const std::string_view item : split_list(list)) {
    const std::size_t bytes = parse_size(item);
    if (bytes == 0 || bytes % sizeof(float) != 0 || bytes > std::size_t{4} << 30) {
      throw UsageError{fmt::format("'{}' is not a multiple of 4 bytes, up to 4G", item)};
    }
    sizes.push_back(bytes);
  }
  return sizes;
}

void print_line(const std::string& line) {
  fmt::print("{}\n", line);
  (void)std::fflush(stdout);
}

}  // namespace

Plan parse_plan(Arguments arguments, std::vector<Flag> more) {
  Plan plan;
  const auto choose = [&](std::string_view text) {
    plan.with_ccl = parse_choice(text, {"ccl", "peer", "algorithms"}) != 1;
    plan.with_algorithms = text == "algorithms";
    plan.with_peer = !plan.with_ccl;
  };
  more.insert(
      more.end(),
      {{"", "--sizes", "LIST", "message sizes", [&](auto text) { plan.sizes = parse_sizes(text); }},
       {"", "--rounds", "N", "counted rounds",
        [&](auto text) { plan.rounds = parse_int(text, 1); }},
       {"", "--only", "ccl|peer|algorithms", "leave out the other library", choose},
       {"", "--timeout", "SECONDS", "limit on any one stage",
        [&](auto text) { plan.timeout = std::chrono::seconds{parse_int(text, 1)}; }}});
  if (!parse_flags(arguments, more).empty() || plan.sizes.empty()) {
    throw UsageError{"ccl-compare runs this program. It needs --sizes and takes\n" +
                     describe_flags(more)};
  }
  return plan;
}

int calls_per_round(std::size_t bytes, std::size_t budget, int least, int most) {
  return static_cast<int>(
      std::clamp(budget / bytes, static_cast<std::size_t>(least), static_cast<std::size_t>(most)));
}

void take_turns(const Plan& plan, const Cell& cell, std::span<const Turn> turns, Watchdog& watchdog,
                bool reports) {
  std::vector<std::vector<double>> microseconds(turns.size());
  std::uint32_t seed = 0;
  for (int round = 0; round <= plan.rounds; ++round) {
    for (std::size_t step = 0; step < turns.size(); ++step) {
      const std::size_t turn = (step + static_cast<std::size_t>(round)) % turns.size();
      watchdog.enter(fmt::format("{}, {}, {} bytes, round {}", turns[turn].library, cell.mode,
                                 cell.bytes, round));
      const double seconds = turns[turn].round(++seed);
      if (round > 0) microseconds[turn].push_back(seconds * 1e6);
    }
  }
  if (!reports) return;
  for (std::size_t turn = 0; turn < turns.size(); ++turn) {
    print_line(fmt::format(R"({{"library": "{}", "mode": "{}", "bytes": {}, "us": [{:.4f}]}})",
                           turns[turn].library, cell.mode, cell.bytes,
                           fmt::join(microseconds[turn], ", ")));
  }
}

void require_correct(std::uint64_t wrong, std::string_view library, int rank, std::size_t bytes) {
  if (wrong == 0) return;
  fail_now(
      fmt::format("{} gave rank {} {} wrong elements in {} bytes", library, rank, wrong, bytes));
}

void print_fact(std::string_view name, std::string_view value) {
  print_line(fmt::format(R"({{"fact": "{}", "value": "{}"}})", name, value));
}

}  // namespace bench
