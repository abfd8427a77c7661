// Times the solver of examples/solver with ccl and with MPI, in the same processes.

#include <fmt/core.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <ccl/bootstrap/mpi.hpp>
#include <ccl/ccl.hpp>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <stdexcept>
#include <vector>

#include "../../examples/solver/problem.hpp"
#include "../../examples/solver/ranks.hpp"
#include "../common/flags.hpp"

namespace {

/// Communicates through either library, so that both run one copy of the solver's machine code.
class EitherRanks {
 public:
  struct Exchange {
    EitherRanks& owner;
    ccl::Request request{};

    void wait() {
      if (!owner.uses_mpi_) return request.wait();
      MPI_Waitall(4, owner.requests_.data(), MPI_STATUSES_IGNORE);
    }
  };

  EitherRanks(ccl::Communicator<>& comm, bool uses_mpi)
      : ccl_{comm},
        uses_mpi_{uses_mpi},
        above_{comm.rank() > 0 ? comm.rank() - 1 : MPI_PROC_NULL},
        below_{comm.rank() + 1 < comm.size() ? comm.rank() + 1 : MPI_PROC_NULL} {}

  Exchange start_halo_exchange(solver::Strip& strip) {
    if (!uses_mpi_) return {*this, ccl_.start_halo_exchange(strip)};
    const auto count = static_cast<int>(strip.width);
    const auto swap_rows = [&](std::size_t own, std::size_t halo, int peer, MPI_Request* pair) {
      MPI_Irecv(strip.row(halo).data(), count, MPI_DOUBLE, peer, 0, MPI_COMM_WORLD, pair);
      MPI_Isend(strip.row(own).data(), count, MPI_DOUBLE, peer, 0, MPI_COMM_WORLD, pair + 1);
    };
    swap_rows(1, 0, above_, requests_.data());
    swap_rows(strip.rows, strip.rows + 1, below_, requests_.data() + 2);
    return {*this};
  }

  [[nodiscard]] double sum(double value) const {
    if (!uses_mpi_) return ccl_.sum(value);
    double total = 0;
    MPI_Allreduce(&value, &total, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    return total;
  }

 private:
  solver::Ranks ccl_;
  bool uses_mpi_;
  int above_;
  int below_;
  std::array<MPI_Request, 4> requests_{};
};

struct Options {
  std::vector<std::size_t> widths{64, 2048};
  std::size_t iterations = 100;
  std::size_t rounds = 7;
  /// A round repeats a small solve until it has updated about this many points.
  std::size_t points = 50'000'000;
};

struct Round {
  /// The time of one iteration on the slowest rank.
  double microseconds;
  solver::Strip solution;
};

[[gnu::noinline]] Round run_round(ccl::Communicator<>& comm, bool uses_mpi,
                                  const solver::Strip& source, const Options& options) {
  EitherRanks ranks{comm, uses_mpi};
  const std::size_t repeats = 1 + options.points / source.width / source.width / options.iterations;
  // The first solve is short and untimed, and lines the ranks up.
  solver::Solution solution = solver::solve(ranks, source, 2);
  std::size_t iterations = 0;
  const auto start = std::chrono::steady_clock::now();
  for (std::size_t i = 0; i < repeats; ++i) {
    solution = solver::solve(ranks, source, options.iterations);
    iterations += solution.iterations;
  }
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  return {comm.all_reduce(time.count(), ccl::max) / static_cast<double>(iterations),
          std::move(solution.values)};
}

double median(std::vector<double> times) {
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void compare(ccl::Communicator<>& comm, std::size_t width, const Options& options) {
  const auto size = static_cast<std::size_t>(comm.size());
  if (width < size) throw bench::UsageError{"a grid needs a row for each rank"};
  const solver::Strip source =
      solver::Problem{width, static_cast<std::size_t>(comm.rank()), size}.source();
  std::vector<double> ccl_times;
  std::vector<double> mpi_times;
  for (std::size_t round = 0; round < options.rounds; ++round) {
    Round with_ccl = run_round(comm, false, source, options);
    Round with_mpi = run_round(comm, true, source, options);
    // The libraries may add the ranks' sums in different orders.
    const auto is_close = [](double a, double b) { return std::abs(a - b) < 1e-9; };
    const bool same =
        std::ranges::equal(with_ccl.solution.own(), with_mpi.solution.own(), is_close);
    if (!comm.all_reduce(same, ccl::logical_and))
      throw std::runtime_error{"ccl and MPI found different solutions"};
    ccl_times.push_back(with_ccl.microseconds);
    mpi_times.push_back(with_mpi.microseconds);
  }
  if (comm.rank() != 0) return;
  fmt::print("| {0} × {0} | {1} | {2:.2f} | {3:.2f} | {4:.2f}× |\n", width, size, median(ccl_times),
             median(mpi_times), median(mpi_times) / median(ccl_times));
}

int run(bench::Arguments arguments) {
  Options options;
  CLI::App app{"Times a conjugate-gradient solver with ccl and with MPI. Start it with mpirun."};
  app.option_defaults()->always_capture_default()->delimiter(',');
  app.add_option("--widths", options.widths, "The points along a side of each grid")
      ->check(CLI::Range{1, 1 << 16});
  app.add_option("--iterations", options.iterations, "The most iterations of one solve")
      ->check(bench::at_least(1));
  app.add_option("--rounds", options.rounds, "The rounds whose median is printed")
      ->check(bench::at_least(1));
  app.add_option("--points", options.points, "The points that a round updates at least")
      ->check(bench::at_least(0));
  if (!bench::parse_flags(app, arguments)) return 0;

  ccl::Communicator<> comm{ccl::MpiBootstrap{MPI_COMM_WORLD}};
  if (comm.rank() == 0)
    fmt::print(
        "| Grid | Ranks | ccl, µs an iteration | MPI | MPI / ccl |\n|---|---|---|---|---|\n");
  for (const std::size_t width : options.widths) compare(comm, width, options);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const int status = bench::run_main(argc, argv, run);
  MPI_Finalize();
  return status;
}
