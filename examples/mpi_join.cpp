// Two ways to join the ranks of an MPI job.

#include <mpi.h>

#include <ccl/bootstrap/mpi.hpp>
#include <ccl/ccl.hpp>
#include <iostream>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);

  ccl::Communicator<> comm{ccl::MpiBootstrap{MPI_COMM_WORLD}};

  // As with NCCL: rank 0 makes an ID, and MPI carries it to the others.
  ccl::UniqueId id;
  if (rank == 0) id = ccl::UniqueId::generate();
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  ccl::Communicator<> other{id, rank, size};

  const int sum = comm.all_reduce(rank + 1, ccl::sum);

  const bool correct = sum == size * (size + 1) / 2 && other.all_reduce(rank + 1, ccl::sum) == sum;
  std::cout << "rank " << rank << " of " << size << ": sum " << sum
            << (correct ? ", correct\n" : ", WRONG\n");
  MPI_Finalize();
  return correct ? 0 : 1;
}
