#include <algorithm>
#include <cstdlib>
#include <span>
#include <vector>

#include "mixed.hpp"

namespace {

void must(cudaError_t status) {
  if (status != cudaSuccess) std::abort();
}

}  // namespace

int sum_on_host(ccl::Communicator<>& comm, int value) { return comm.all_reduce(value, ccl::sum); }

int sum_on_device(ccl::Communicator<ccl::CudaStack>& comm, int value) {
  std::vector<int> values(10'000, value);
  const std::size_t bytes = values.size() * sizeof(int);
  int* buffer = nullptr;
  cudaStream_t stream = nullptr;
  must(cudaMalloc(&buffer, bytes));
  must(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  must(cudaMemcpy(buffer, values.data(), bytes, cudaMemcpyHostToDevice));
  must(cudaDeviceSynchronize());

  // Ranks may share a GPU, where the calls around these could wait for a peer's kernel.
  comm.barrier();
  comm.all_reduce(std::span{buffer, values.size()}, ccl::sum, stream);
  must(cudaStreamSynchronize(stream));
  comm.barrier();

  must(cudaMemcpy(values.data(), buffer, bytes, cudaMemcpyDeviceToHost));
  must(cudaStreamDestroy(stream));
  must(cudaFree(buffer));
  return std::ranges::count(values, values[0]) == std::ssize(values) ? values[0] : -1;
}
