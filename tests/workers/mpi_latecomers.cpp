// mpi_latecomers DELAY...: each rank tries to meet after its delay in seconds, or "never", and
// prints how that went.

#include <mpi.h>

#include <ccl/bootstrap/mpi.hpp>
#include <chrono>
#include <cstdio>
#include <string>
#include <thread>

int main(int argc, char** argv) {
  const bool refused_early = !ccl::MpiBootstrap{MPI_COMM_WORLD}.exchange({}, {});
  MPI_Init(&argc, &argv);
  const ccl::MpiBootstrap bootstrap{MPI_COMM_WORLD};
  MPI_Barrier(MPI_COMM_WORLD);
  if (const std::string delay = argv[1 + bootstrap.rank()]; delay != "never") {
    std::this_thread::sleep_for(std::chrono::seconds{std::stoi(delay)});
    const auto offers = bootstrap.exchange({}, {.timeout = std::chrono::seconds{2}});
    std::puts(offers ? "met" : offers.error().what());
  }
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Finalize();
  return refused_early ? 0 : 1;
}
