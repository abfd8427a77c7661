// Instantiates the kernels for the types whose conversions depend on the architecture.

#include <ccl/cuda.cuh>
#include <span>

template <class T>
void sum_on_stream(ccl::Communicator<ccl::CudaStack>& comm, std::span<T> in, cudaStream_t stream) {
  comm.all_reduce(in, ccl::sum, stream);
}

void use_kernels(ccl::Communicator<ccl::CudaStack>& comm, cudaStream_t stream) {
  sum_on_stream<__half>(comm, {}, stream);
  sum_on_stream<__nv_bfloat16>(comm, {}, stream);
  sum_on_stream<__nv_fp8_e4m3>(comm, {}, stream);
  comm.barrier(stream);
}
