// Measures what links between the processes of one host cost: their first calls, and their memory.

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "../common/processes.hpp"
#include "../common/run_main.hpp"

namespace {

using Comm = ccl::Communicator<>;

/// Returns the median time in µs of so many checked all-reduces.
double median_time(Comm& comm, const std::vector<float>& in, std::vector<float>& out, int calls) {
  std::vector<double> times;
  for (int call = 0; call < calls; ++call) {
    out.back() = 0;
    const auto start = std::chrono::steady_clock::now();
    comm.all_reduce(in, out, ccl::sum);
    const auto end = std::chrono::steady_clock::now();
    times.push_back(std::chrono::duration<double, std::micro>{end - start}.count());
    if (out.back() != static_cast<float>(comm.size())) throw std::runtime_error{"a wrong sum"};
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

/// Binds the thread to a CPU of its own while it lives, as mpirun binds two ranks. Unbound ranks
/// often start on one CPU, which would hide the cost of the link.
class CpuBinding {
 public:
  explicit CpuBinding(int rank) {
    bench::require_system(::sched_getaffinity(0, sizeof allowed_, &allowed_) == 0, "affinity");
    int skipped = rank % CPU_COUNT(&allowed_);
    std::size_t cpu = 0;
    while (!CPU_ISSET(cpu, &allowed_) || skipped-- > 0) ++cpu;
    cpu_set_t own{};
    CPU_SET(cpu, &own);
    bench::require_system(::sched_setaffinity(0, sizeof own, &own) == 0, "affinity");
  }
  CpuBinding(const CpuBinding&) = delete;
  CpuBinding& operator=(const CpuBinding&) = delete;
  ~CpuBinding() { ::sched_setaffinity(0, sizeof allowed_, &allowed_); }

 private:
  cpu_set_t allowed_{};
};

bool print_first_calls(Comm& comm, std::size_t bytes) {
  const CpuBinding binding{comm.rank()};
  const std::vector<float> in(bytes / sizeof(float), 1);
  std::vector<float> out(in.size());
  const double first = median_time(comm, in, out, 100);
  const double later = median_time(comm, in, out, 10'000);
  if (comm.rank() == 0)
    fmt::print("| {} KiB | {:.2f} | {:.2f} | {:.2f} |\n", bytes >> 10, first, later, first / later);
  return true;
}

/// Each page counts as a fraction for each process that maps it, so the ranks' figures add up.
double shared_mib() {
  std::ifstream file{"/proc/self/smaps_rollup"};
  double kib = 0;
  for (std::string word; file >> word;) {
    if (word == "Pss_Shmem:" && file >> kib) return kib / 1024;
  }
  throw std::runtime_error{"/proc/self/smaps_rollup has no Pss_Shmem"};
}

bool print_memory(Comm& comm) {
  const auto size = static_cast<std::size_t>(comm.size());
  bool right = true;
  for (const std::size_t part : {4U, 256U, 4096U, 65'536U}) {
    const std::vector<int> in(size * part, comm.rank());
    std::vector<int> out(in.size());
    for (int call = 0; call < 12; ++call) comm.all_to_all(in, out);
    for (std::size_t i = 0; i < out.size(); ++i) right &= out[i] == static_cast<int>(i / part);
  }
  comm.barrier();
  const double total = comm.all_reduce(shared_mib(), ccl::sum);
  if (comm.rank() == 0) fmt::print("| {} | {:.0f} | {:.1f} |\n", size, total, total / comm.size());
  return right;
}

int run(bench::Arguments arguments) {
  if (arguments.size() > 1) throw bench::UsageError{"it takes no arguments"};
  bool right = true;
  fmt::print("| All-reduce, 2 ranks | First 100 calls, µs | Later calls, µs | Ratio |\n");
  fmt::print("|---|---|---|---|\n");
  for (const std::size_t kib : {1U, 4U, 8U, 16U, 32U, 256U}) {
    right &= bench::run_processes(2, {}, [&](Comm& c) { return print_first_calls(c, kib << 10); });
  }
  fmt::print("\n| Ranks | Shared memory after all-to-all, MiB | For each rank |\n|---|---|---|\n");
  for (const int ranks : {8, 16, 24, 64}) right &= bench::run_processes(ranks, {}, print_memory);
  return right ? 0 : 1;
}

}  // namespace

int main(int argc, char** argv) { return bench::run_main(argc, argv, run); }
