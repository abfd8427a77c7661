#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cases.hpp"
#include "options.hpp"
#include "report.hpp"

namespace bench {

template <class Comm>
void host_barrier(Comm& comm) {
  (void)comm.all_reduce(0.0, ccl::sum);
}

/// Runs cases at every size on one rank. A `Rank` has `comm()`, `data()`, two `buffer(i)`,
/// `device()`, `call<Collective>(...)` and `seconds_per_call(n, timed, call)`, which returns with
/// the calls complete. Barriers keep work on the data apart from any rank's collectives.
template <class Rank>
class Sweep {
 public:
  Sweep(const Options& options, Rank& rank)
      : options_{options},
        rank_{rank},
        place_{rank.comm().rank(), rank.comm().size(), options.root} {
    if (place_.root >= place_.ranks) throw UsageError{"-r is not one of the ranks"};
  }

  /// Tells whether every result was right.
  bool run(const std::vector<Case<Rank>>& cases) {
    std::optional<Report> report;
    if (place_.rank == 0) report.emplace(options_, place_.ranks, rank_.device());
    for (int cycle = 0; cycle < options_.cycles; ++cycle) {
      for (const Case<Rank>& one : cases) {
        for (const std::size_t bytes : options_.sizes()) {
          const Row row = measure_row(one, bytes);
          if (report) report->add(row);
        }
      }
    }
    if (report) report->finish();
    return correct_;
  }

 private:
  Row measure_row(const Case<Rank>& one, std::size_t bytes) {
    const Layout layout = one.layout(bytes / one.element_size, place_);
    const auto part = [&](std::size_t buffer, std::size_t offset, std::size_t count) {
      return rank_.buffer(buffer).subspan((options_.unalign + offset) * one.element_size,
                                          count * one.element_size);
    };
    return {
        .bytes = std::max(layout.in_count, layout.out_count) * one.element_size,
        .count = std::min(layout.in_count, layout.out_count),
        .type = one.type,
        .op = one.op,
        .root = one.rooted ? place_.root : -1,
        .bus_factor = one.bus_factor(place_.ranks),
        .out_of_place =
            measure(one, part(0, 0, layout.in_count), part(1, 0, layout.out_count), false),
        .in_place = measure(one, part(1, layout.in_offset, layout.in_count),
                            part(1, layout.out_offset, layout.out_count), true),
    };
  }

  Measurement measure(const Case<Rank>& one, RawSpan in, RawSpan out, bool in_place) {
    Pattern pattern = one.pattern;
    pattern.ranks = place_.ranks;
    const auto run_calls = [&](int calls, bool timed) {
      pattern.seed = ++seed_;
      rank_.data().poison(out);
      one.fill(rank_, in, {pattern, place_.rank});
      host_barrier(rank_.comm());
      const auto call = [&] { one.call(rank_, in, out, place_.root); };
      const double seconds = rank_.seconds_per_call(calls, timed, call);
      host_barrier(rank_.comm());
      return seconds;
    };
    const auto count_wrong = [&] { return one.count_wrong(rank_, out, pattern, place_); };

    if (options_.warmup_iterations > 0) run_calls(options_.warmup_iterations, false);
    const double seconds = combine(run_calls(options_.iterations, true));
    if (options_.checks == 0) return {seconds, std::nullopt};

    // In place, each timed call has fed on the one before, so only a single call can be checked.
    std::uint64_t wrong = in_place ? 0 : count_wrong();
    for (int i = 0; i < options_.checks; ++i) {
      run_calls(1, false);
      wrong += count_wrong();
    }
    // The rank's own count decides too, since the total comes from the library under test.
    const std::uint64_t total = rank_.comm().all_reduce(wrong, ccl::sum);
    if (wrong > 0 || total > 0) correct_ = false;
    return {seconds, total};
  }

  double combine(double seconds) {
    auto& comm = rank_.comm();
    if (options_.average == Average::first_rank) return seconds;
    if (options_.average == Average::mean) return comm.all_reduce(seconds, ccl::sum) / place_.ranks;
    const double sign = options_.average == Average::slowest ? 1 : -1;
    return sign * comm.all_reduce(sign * seconds, ccl::max);
  }

  const Options& options_;
  Rank& rank_;
  Place place_;
  std::uint32_t seed_ = 0;
  bool correct_ = true;
};

}  // namespace bench
