// beside_mpi LIBRARY STEP...: uses ccl and the MPI library of that name in one process.
//
// The steps are init, barrier and finalize for MPI, sum for a new communicator of ccl, and fail,
// with which all ranks but 0 exit. The library is loaded by name, so one program serves every MPI.

#include <dlfcn.h>

#include <ccl/ccl.hpp>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace {

template <class... Args>
void call(void* library, const char* name, Args... args) {
  auto* const function = reinterpret_cast<int (*)(Args...)>(::dlsym(library, name));
  if (function == nullptr || function(args...) != 0) std::abort();
}

}  // namespace

int main(int argc, char** argv) {
  void* mpi = nullptr;
  int rank = -1;
  for (int index = 2; index < argc; ++index) {
    const std::string_view step = argv[index];
    if (step == "init") {
      mpi = ::dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL);
      call<void*, void*>(mpi, "MPI_Init", nullptr, nullptr);
    } else if (step == "barrier") {
      constexpr int world_of_mpich = 0x44000000;
      void* const world = ::dlsym(mpi, "ompi_mpi_comm_world");
      world != nullptr ? call(mpi, "MPI_Barrier", world) : call(mpi, "MPI_Barrier", world_of_mpich);
    } else if (step == "finalize") {
      call(mpi, "MPI_Finalize");
    } else if (step == "fail") {
      if (rank != 0) return 3;
    } else {
      auto comm = ccl::Communicator<>::from_environment();
      rank = comm.rank();
      std::printf("sum %d\n", comm.all_reduce(1, ccl::sum));
      std::fflush(stdout);
    }
  }
  return 0;
}
