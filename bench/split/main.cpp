// Times making, using and destroying a split with ccl and with MPI, and says what a split holds.

#include <fmt/core.h>
#include <mpi.h>

#include <algorithm>
#include <ccl/bootstrap/mpi.hpp>
#include <ccl/ccl.hpp>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <vector>

#include "../common/run_main.hpp"

namespace {

using Comm = ccl::Communicator<>;

constexpr int rounds = 7;
constexpr int splits_in_round = 200;
constexpr int live_splits = 1000;

/// Returns the time in µs of one of `count` calls of `action`, on the slowest rank.
template <class Action>
double time_of(Comm& comm, int count, const Action& action) {
  comm.barrier();
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < count; ++i) action();
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  return comm.all_reduce(time.count(), ccl::max) / count;
}

double median(std::vector<double> times) {
  std::ranges::sort(times);
  return times[times.size() / 2];
}

Comm split_and_use(Comm& comm) {
  Comm child = comm.split(0, comm.rank());
  if (child.size() != comm.size()) throw std::runtime_error{"a split has lost a rank"};
  child.barrier();
  return child;
}

void compare_with_mpi(Comm& comm) {
  std::vector<double> ccl_times;
  std::vector<double> mpi_times;
  for (int round = 0; round < rounds; ++round) {
    ccl_times.push_back(time_of(comm, splits_in_round, [&] { split_and_use(comm); }));
    mpi_times.push_back(time_of(comm, splits_in_round, [&] {
      MPI_Comm child = MPI_COMM_NULL;
      MPI_Comm_split(MPI_COMM_WORLD, 0, comm.rank(), &child);
      MPI_Barrier(child);
      MPI_Comm_free(&child);
    }));
  }
  if (comm.rank() != 0) return;
  fmt::print("| Ranks | Split, barrier and destroy: ccl, µs | MPI |\n|---|---|---|\n");
  fmt::print("| {} | {:.1f} | {:.1f} |\n", comm.size(), median(ccl_times), median(mpi_times));
}

struct Held {
  long threads = entries_in("/proc/self/task");
  long descriptors = entries_in("/proc/self/fd");
  double mib = proportional_mib();

  static long entries_in(const char* folder) {
    return std::distance(std::filesystem::directory_iterator{folder}, {});
  }

  /// A shared page counts as a fraction for each process that maps it.
  static double proportional_mib() {
    std::ifstream file{"/proc/self/smaps_rollup"};
    double kib = 0;
    for (std::string word; file >> word;) {
      if (word == "Pss:" && file >> kib) return kib / 1024;
    }
    throw std::runtime_error{"/proc/self/smaps_rollup has no Pss"};
  }
};

void print_what_splits_hold(Comm& comm) {
  std::vector<Comm> children;
  const Held before;
  const double time = time_of(comm, live_splits, [&] { children.push_back(split_and_use(comm)); });
  const Held after;
  comm.barrier();
  if (comm.rank() != 0) return;
  fmt::print("\n| Live splits | Each, µs | More threads | More descriptors | More memory, MiB |\n");
  fmt::print("|---|---|---|---|---|\n| {} | {:.0f} | {} | {} | {:.1f} |\n", live_splits, time,
             after.threads - before.threads, after.descriptors - before.descriptors,
             after.mib - before.mib);
}

int run(bench::Arguments arguments) {
  if (arguments.size() > 1) throw bench::UsageError{"it takes no arguments; start it with mpirun"};
  Comm comm{ccl::MpiBootstrap{MPI_COMM_WORLD}};
  compare_with_mpi(comm);
  print_what_splits_hold(comm);
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const int status = bench::run_main(argc, argv, run);
  MPI_Finalize();
  return status;
}
