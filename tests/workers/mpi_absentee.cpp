// mpi_absentee RANK: every rank but that one tries to meet, and prints why it could not.

#include <mpi.h>

#include <ccl/bootstrap/mpi.hpp>
#include <cstdio>
#include <string>

int main(int argc, char** argv) {
  const bool refused_early = !ccl::MpiBootstrap{MPI_COMM_WORLD}.exchange({}, {});
  MPI_Init(&argc, &argv);
  const ccl::MpiBootstrap bootstrap{MPI_COMM_WORLD};
  if (bootstrap.rank() != std::stoi(argv[1])) {
    const auto offers = bootstrap.exchange({}, {.timeout = std::chrono::seconds{1}});
    std::puts(offers ? "met" : offers.error().what());
  }
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Finalize();
  return refused_early ? 0 : 1;
}
