#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <atomic>
#include <ccl/cuda.cuh>
#include <cstdint>

#include "../common/device_data.cuh"
#include "devices.hpp"
#include "sweep.hpp"

namespace bench {
namespace {

using Communicator = ccl::Communicator<ccl::CudaStack>;

class DeviceRank {
 public:
  DeviceRank(const Options& options, Communicator& comm, std::string device)
      : options_{options}, comm_{comm}, device_{std::move(device)} {}

  Communicator& comm() { return comm_; }
  [[nodiscard]] const DeviceData& data() const { return data_; }
  RawSpan buffer(std::size_t which) { return {buffers_[which].get(), capacity_}; }
  [[nodiscard]] const std::string& device() const { return device_; }

  template <class T>
  void move(const Call& call) {
    move_data<T>(comm_, call, stream_.get());
  }

  template <class T, class Op>
  void reduce(const Call& call, Op op) {
    reduce_data<T>(comm_, call, op, stream_.get());
  }

  template <class Body>
  double seconds_per_call(int calls, bool timed, const Body& call) {
    const auto enqueue = [&] {
      for (int i = 0; i < calls; ++i) call();
    };
    const bool replay = timed && options_.graph_launches > 0;
    const double seconds =
        replay ? seconds_per_replay(enqueue) : timer_.seconds(stream_.get(), enqueue);
    comm_.check();
    return seconds / calls;
  }

 private:
  template <class Enqueue>
  double seconds_per_replay(const Enqueue& enqueue) {
    const Graph graph = capture(stream_.get(), enqueue);
    // Making or destroying a graph must not overlap another rank's replays.
    host_barrier(comm_);
    const double seconds = timer_.seconds(stream_.get(), [&] {
      for (int i = 0; i < options_.graph_launches; ++i) launch(graph, stream_.get());
    });
    host_barrier(comm_);
    return seconds / options_.graph_launches;
  }

  const Options& options_;
  Communicator& comm_;
  std::string device_;
  std::size_t capacity_ = buffer_capacity(options_);
  Stream stream_ = make_stream();
  StreamTimer timer_;
  DeviceData data_{stream_.get()};
  std::array<DeviceMemory<std::byte>, 2> buffers_{allocate_on_device<std::byte>(capacity_),
                                                  allocate_on_device<std::byte>(capacity_)};
};

// The list is short, because each pair of type and op compiles its own kernels. Calls that move
// data share theirs.
Catalogue<DeviceRank> catalogue() {
  Catalogue<DeviceRank> cases;
  cases.add<std::int32_t, Reduction::sum>({"int32", 24});
  cases.add<__half, Reduction::sum>({"half", 11});
  cases.add<__nv_bfloat16, Reduction::sum>({"bfloat16", 8});
  cases.add<float, Reduction::sum, Reduction::max>({"float", 24});
  return cases;
}

}  // namespace

bool run_on_cuda(const Options& options) {
  const auto cases = catalogue().select(options);
  const int devices = start_cuda();
  std::atomic<bool> correct = true;
  const auto sweep = [&](Communicator& comm) {
    int device = 0;
    check(cudaGetDevice(&device), "cudaGetDevice");
    const bool shared =
        comm.all_reduce(options.ranks.value_or(ccl::local_rank() + 1), ccl::max) > devices;
    DeviceRank rank{options, comm,
                    device_name(device) + (shared ? " (ranks share a GPU: not NVLink)" : "")};
    try {
      if (!Sweep<DeviceRank>{options, rank}.run(cases)) correct = false;
    } catch (...) {
      // Freeing the buffers waits for the other ranks' kernels, which wait for this rank.
      comm.abort();
      throw;
    }
  };

  ccl::Config config;
  config.timeout = options.timeout;
  if (options.ranks) {
    ccl::run_local<ccl::CudaStack>(*options.ranks, sweep, config);
  } else {
    check(cudaSetDevice(ccl::local_rank() % devices), "cudaSetDevice");
    auto comm = Communicator::from_environment(config);
    sweep(comm);
  }
  return correct;
}

std::string describe_cuda_cases() { return catalogue().describe(); }

}  // namespace bench
