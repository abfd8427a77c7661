// Sums a vector over the ranks that mpirun, torchrun or srun started, or over one rank alone.

#include <algorithm>
#include <ccl/ccl.hpp>
#include <iostream>
#include <vector>

int main() {
  auto comm = ccl::Communicator<>::from_environment();

  std::vector<float> gradient(1 << 20, static_cast<float>(comm.rank() + 1));
  comm.all_reduce(gradient, ccl::sum);

  const int expected = comm.size() * (comm.size() + 1) / 2;
  const bool correct = std::ranges::count(gradient, static_cast<float>(expected)) == 1 << 20;
  std::cout << "rank " << comm.rank() << " of " << comm.size() << ": sum " << gradient.front()
            << (correct ? ", correct\n" : ", WRONG\n");
  return correct ? 0 : 1;
}
