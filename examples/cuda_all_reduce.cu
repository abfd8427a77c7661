// Sums a vector in GPU memory over the ranks that a launcher started, on a stream.

#include <algorithm>
#include <ccl/cuda.cuh>
#include <iostream>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

static void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error{cudaGetErrorString(status)};
}

int main() {
  int devices = 0;
  check(cudaGetDeviceCount(&devices));
  check(cudaSetDevice(ccl::local_rank() % devices));
  auto comm = ccl::Communicator<ccl::CudaStack>::from_environment();

  std::vector<float> values(1 << 20, static_cast<float>(comm.rank() + 1));
  const std::size_t bytes = values.size() * sizeof(float);
  float* gradient = nullptr;
  check(cudaMalloc(&gradient, bytes));
  const std::unique_ptr<void, cudaError_t (*)(void*)> owner{gradient, cudaFree};

  cudaStream_t stream = cudaStreamPerThread;
  check(cudaMemcpyAsync(gradient, values.data(), bytes, cudaMemcpyHostToDevice, stream));
  comm.all_reduce(std::span{gradient, values.size()}, ccl::sum, stream);
  check(cudaMemcpyAsync(values.data(), gradient, bytes, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  comm.check();  // A failure on the stream shows here.

  const int expected = comm.size() * (comm.size() + 1) / 2;
  const bool correct = std::ranges::count(values, static_cast<float>(expected)) == 1 << 20;
  std::cout << "rank " << comm.rank() << " of " << comm.size() << ": sum " << values.front()
            << (correct ? ", correct\n" : ", WRONG\n");
  return correct ? 0 : 1;
}
