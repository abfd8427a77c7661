// Shows that a host compiler gets CUDA's headers and runtime.

#include <cuda_runtime_api.h>

#include "switches.hpp"

void print_switches_of_nvcc();

int main() {
  print_switches();
  print_switches_of_nvcc();
  return cudaGetErrorName(cudaSuccess) != nullptr ? 0 : 1;
}
