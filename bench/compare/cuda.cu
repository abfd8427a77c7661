// Runs the GPU's comparisons, with a thread or a process for each rank.

#include <sys/mman.h>

#include <functional>
#include <new>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "../common/processes.hpp"
#include "device_comparison.cuh"
#include "device_start_up.cuh"

namespace bench {
namespace {

void run_rank(DeviceJob& job, int rank) {
  // These are declared outside the `try`, so that a failure is reported before their destructors
  // wait to free memory.
  std::optional<DeviceComparison> comparison;
  std::optional<DeviceStartUp> start_up;
  try {
    check(cudaSetDevice(job.gpu_of(rank)), "cudaSetDevice");
    if (job.options.start_up) {
      start_up.emplace(job, rank).measure();
    } else {
      run_rounds(job.options.plan, comparison.emplace(job, rank), job.watchdog, rank == 0);
    }
  } catch (const std::exception& error) {
    fail_now("rank " + std::to_string(rank) + ": " + error.what());
  }
  job.barrier();
  job.watchdog.enter("shutting down");
}

/// Tells ccl-compare which rows can run here.
void describe_machine(const DeviceOptions& options) {
  const Watchdog watchdog{options.plan.timeout};
  const int gpus = start_cuda();
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  print_fact("gpus", std::to_string(gpus));
  print_fact("gpu", device_name(0));
  print_fact("free_memory", std::to_string(free));
  try {
    const Nccl nccl{options.nccl_path};
    if (gpus == 1 && nccl.version_code() < 22900) {
      print_fact("no_nccl", "NCCL " + nccl.version() + " refuses several ranks on one GPU");
    }
  } catch (const std::runtime_error& error) {
    print_fact("no_nccl", error.what());
  }
}

/// The mapping lasts as long as the process.
SharedState& make_shared_state(int ranks) {
  void* memory = ::mmap(nullptr, sizeof(SharedState), PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  require_system(memory != MAP_FAILED, "mmap");
  return *new (memory) SharedState{ranks};
}

/// This process never starts CUDA, which a forked child could then not use.
bool run_as_processes(const DeviceOptions& options, SharedState& shared) {
  Children children;
  for (int rank = 0; rank < options.ranks; ++rank) {
    children.start([&] {
      DeviceJob job{options, shared, rank};
      run_rank(job, rank);
      return true;
    });
  }
  return children.wait_unless_one_fails();
}

int run(Arguments arguments) {
  const std::optional<DeviceOptions> parsed = parse_device_options(arguments);
  if (!parsed) return 0;
  const DeviceOptions& options = *parsed;
  if (options.describe) {
    describe_machine(options);
    return 0;
  }
  if (options.start_up) print_beginning("start-up");
  SharedState& shared = make_shared_state(options.ranks);
  if (options.processes) return run_as_processes(options, shared) ? 0 : 1;
  DeviceJob job{options, shared, std::nullopt};
  std::vector<std::jthread> threads;
  threads.reserve(static_cast<std::size_t>(options.ranks));
  for (int rank = 0; rank < options.ranks; ++rank)
    threads.emplace_back(run_rank, std::ref(job), rank);
  return 0;
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_main(argc, argv, bench::run); }
