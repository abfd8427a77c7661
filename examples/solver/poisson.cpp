// Solves Poisson's equation on the ranks that a launcher started, or on one rank alone, and
// compares the result with the known solution.

#include <ccl/ccl.hpp>
#include <cstddef>
#include <iostream>
#include <utility>

#include "problem.hpp"
#include "ranks.hpp"

int main() {
  constexpr std::size_t width = 64;
  auto comm = ccl::Communicator<>::from_environment();
  const auto size = static_cast<std::size_t>(comm.size());
  if (size > width) {
    std::cerr << "the grid has " << width << " rows, which is too few for " << size << " ranks\n";
    return 1;
  }

  const solver::Problem problem{width, static_cast<std::size_t>(comm.rank()), size};
  solver::Ranks ranks{comm};
  solver::Solution solution = solver::solve(ranks, problem.source(), width * width);

  const auto [error, worst_rank] =
      comm.all_reduce(std::pair{problem.error_of(solution.values), comm.rank()}, ccl::max);
  const bool correct = error < 1e-10;
  if (comm.rank() == 0) {
    std::cout << solution.iterations << " iterations, largest error " << error << " on rank "
              << worst_rank << " of " << size << (correct ? ", correct\n" : ", WRONG\n");
  }
  return correct ? 0 : 1;
}
