// Joins the ranks of an MPI job: rank 0 makes the ID, and MPI carries it to the others.

#include <mpi.h>

#include <ccl/ccl.hpp>
#include <iostream>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);

  ccl::UniqueId id;
  if (rank == 0) id = ccl::UniqueId::generate();
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  ccl::Communicator<> comm{id, rank, size};

  const int sum = comm.all_reduce(rank + 1, ccl::sum);

  const bool correct = sum == size * (size + 1) / 2;
  std::cout << "rank " << rank << " of " << size << ": sum " << sum
            << (correct ? ", correct\n" : ", WRONG\n");
  MPI_Finalize();
  return correct ? 0 : 1;
}
