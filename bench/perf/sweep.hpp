#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <thread>
#include <vector>

#include "cases.hpp"
#include "layout.hpp"
#include "options.hpp"
#include "report.hpp"

namespace bench {

/// It does not call `barrier()`, since the check of `barrier()` relies on it.
template <class Comm>
void host_barrier(Comm& comm) {
  (void)comm.all_reduce(0.0, ccl::sum);
}

/// Runs cases at every size on one rank. A `Rank` has `comm()`, `data()`, two `buffer(i)`,
/// `device()`, `move<T>(call)`, `reduce<T>(call, op)` and `seconds_per_call(n, timed, call)`, which
/// returns with the calls complete. Barriers keep work on the data apart from any rank's
/// collectives.
template <class Rank>
class Sweep {
 public:
  Sweep(const Options& options, Rank& rank)
      : options_{options},
        collective_{options.collective},
        rank_{rank},
        place_{rank.comm().rank(), rank.comm().size(), 0} {}

  /// Returns whether every result was right.
  bool run(const std::vector<Case<Rank>>& cases) {
    const std::vector<int> roots = options_.roots(place_.ranks);
    std::optional<Report> report;
    if (place_.rank == 0) report.emplace(options_, place_.ranks, rank_.device());
    for (int cycle = 0; cycle < options_.cycles; ++cycle) {
      for (const Case<Rank>& one : cases) {
        for (const int root : roots) {
          place_.root = root;
          for (const std::size_t bytes : options_.sizes()) {
            const Row row = measure_row(one, bytes);
            if (report) report->add(row);
          }
        }
      }
    }
    if (report) report->finish();
    return correct_;
  }

 private:
  Row measure_row(const Case<Rank>& one, std::size_t bytes) {
    const Layout layout = lay_out(collective_.kind, bytes, one.element_size, place_);
    return {
        .bytes = std::max(layout.in.count, layout.out.count) * one.element_size,
        .count = layout.reported_count,
        .type = one.type,
        .op = one.op,
        .root = place_.root,
        .bus_factor = collective_.bus_factor(place_.ranks),
        .out_of_place = measure(one, layout, false),
        .in_place =
            collective_.has_in_place ? std::optional{measure(one, layout, true)} : std::nullopt,
    };
  }

  static RawSpan part(RawSpan buffer, const Case<Rank>& one, Extent extent) {
    return buffer.subspan(extent.offset * one.element_size, extent.count * one.element_size);
  }

  Call make_call(const Case<Rank>& one, const Layout& layout, bool in_place) {
    const auto buffer = [&](std::size_t which, Extent extent) {
      const std::size_t offset = options_.unalign + (in_place ? extent.offset : 0);
      return part(rank_.buffer(which), one, {offset, extent.count});
    };
    return {collective_.kind, buffer(in_place ? 1 : 0, layout.in), buffer(1, layout.out),
            layout.counts, place_};
  }

  Measurement measure(const Case<Rank>& one, const Layout& layout, bool in_place) {
    const Call call = make_call(one, layout, in_place);
    const auto call_once = [&] { one.call(rank_, call); };
    Pattern pattern = one.pattern;
    pattern.ranks = place_.ranks;
    const auto run_calls = [&](int calls, bool timed) {
      pattern.seed = ++seed_;
      rank_.data().poison(call.out);
      one.fill(rank_, call.in, {pattern, place_.rank});
      host_barrier(rank_.comm());
      const double seconds = rank_.seconds_per_call(calls, timed, call_once);
      host_barrier(rank_.comm());
      return seconds;
    };
    const auto count_wrong = [&] {
      std::uint64_t found = 0;
      for (const Piece& piece : layout.expected) {
        found += one.count_wrong(rank_, part(call.out, one, piece.extent),
                                 {pattern, piece.source, piece.first});
      }
      return found;
    };

    if (options_.warmup_iterations > 0) run_calls(options_.warmup_iterations, false);
    const double seconds = combine(run_calls(options_.iterations, true));
    if (options_.checks == 0) return {seconds, std::nullopt};

    // In place, each timed call has used the output of the one before, so only a single call can be
    // checked.
    std::uint64_t wrong = in_place ? 0 : count_wrong();
    for (int i = 0; i < options_.checks; ++i) {
      if (collective_.kind == Kind::barrier) {
        wrong += count_early_exits(call_once);
      } else {
        run_calls(1, false);
        wrong += count_wrong();
      }
    }
    // The rank's own count decides too, since the total comes from the library under test.
    const std::uint64_t total = rank_.comm().all_reduce(wrong, ccl::sum);
    if (wrong > 0 || total > 0) correct_ = false;
    return {seconds, total};
  }

  /// Each rank in turn arrives late, and no rank may leave before it has arrived. Every clock
  /// starts before the delay does, so no clocks are compared and a busy machine cannot fail the
  /// check.
  template <class Barrier>
  std::uint64_t count_early_exits(const Barrier& barrier) {
    constexpr std::chrono::milliseconds delay{10};
    std::uint64_t early = 0;
    for (int late = 0; late < place_.ranks; ++late) {
      const auto start = std::chrono::steady_clock::now();
      host_barrier(rank_.comm());
      if (late == place_.rank) std::this_thread::sleep_for(delay);
      rank_.seconds_per_call(1, false, barrier);
      // Two hosts' clocks may run at slightly different rates.
      if (std::chrono::steady_clock::now() - start < delay * 9 / 10) ++early;
      host_barrier(rank_.comm());
    }
    return early;
  }

  double combine(double seconds) {
    auto& comm = rank_.comm();
    if (options_.average == Average::first_rank) return seconds;
    if (options_.average == Average::mean) return comm.all_reduce(seconds, ccl::sum) / place_.ranks;
    const double sign = options_.average == Average::slowest ? 1 : -1;
    return sign * comm.all_reduce(sign * seconds, ccl::max);
  }

  const Options& options_;
  const Collective& collective_;
  Rank& rank_;
  Position place_;
  std::uint32_t seed_ = 0;
  bool correct_ = true;
};

}  // namespace bench
