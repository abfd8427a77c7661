// An all-reduce of your own, in one kernel. If a rank dies, the kernel ends and check() names it.

#include <ccl/cuda.cuh>
#include <iostream>
#include <memory>
#include <span>
#include <vector>

constexpr int blocks = 4;
constexpr int threads = 256;
constexpr int count = blocks * threads;

// Each rank's buffer has room for the values of every rank.
__global__ void sum_ranks(ccl::DeviceView<float> view, float* values) {
  const unsigned first = blockIdx.x * threads;
  for (int peer = 0; peer < view.size(); ++peer)
    view.put(peer, view.rank() * count + first, values + first, threads);
  if (!view.barrier()) return;  // All ranks' values have arrived.
  float sum = 0;
  for (int peer = 0; peer < view.size(); ++peer)
    sum += view.buffer(view.rank())[peer * count + first + threadIdx.x];
  if (!view.barrier()) return;  // All ranks have read, so the next call may write.
  values[first + threadIdx.x] = sum;
}

int main() {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess) return std::cerr << "there is no GPU\n", 1;
  cudaSetDevice(ccl::local_rank() % devices);
  auto comm = ccl::Communicator<ccl::CudaStack>::from_environment();

  const std::size_t room = static_cast<std::size_t>(comm.size()) * count;
  float* memory = nullptr;
  if (cudaMalloc(&memory, (room + count) * sizeof(float)) != cudaSuccess) return 1;
  const std::unique_ptr<void, cudaError_t (*)(void*)> owner{memory, cudaFree};
  const ccl::Window<float> window = comm.register_window(std::span{memory, room});

  std::vector<float> values(count, static_cast<float>(comm.rank() + 1));
  cudaMemcpy(memory + room, values.data(), count * sizeof(float), cudaMemcpyDefault);
  sum_ranks<<<blocks, threads>>>(window.view(), memory + room);
  cudaMemcpy(values.data(), memory + room, count * sizeof(float), cudaMemcpyDefault);
  comm.check();

  const int expected = comm.size() * (comm.size() + 1) / 2;
  const bool correct = values == std::vector<float>(count, static_cast<float>(expected));
  std::cout << "rank " << comm.rank() << " of " << comm.size() << ": sum " << values.front()
            << (correct ? ", correct\n" : ", WRONG\n");
  return correct ? 0 : 1;
}
