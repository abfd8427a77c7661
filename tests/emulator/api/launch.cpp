// CUDA's functions that put work into a stream: kernels, copies and waits for a value.

#include <cuda.h>

#include <atomic>
#include <cstring>
#include <map>
#include <optional>

#include "../gpu/grid.hpp"
#include "handles.hpp"

using namespace ccl::emulator;

namespace {

/// The caller holds `handles_mutex`. Kernels are registered before `main`, in any order.
std::map<const void*, KernelSignature>& signatures() {
  static auto& all = *new std::map<const void*, KernelSignature>;
  return all;
}

const KernelSignature& signature_of(const void* kernel) {
  const std::lock_guard lock{handles_mutex};
  const auto found = signatures().find(kernel);
  if (found == signatures().end()) fail("a kernel's address did not come from kernel_address()");
  return found->second;
}

int device_of(cudaStream_t stream) {
  const std::lock_guard lock{handles_mutex};
  return resolve(stream).device;
}

/// A copy or a memset, which is done in one turn.
class Copy final : public Task {
 public:
  Copy(Random seed, std::function<void()> copy) : Task{seed}, copy_{std::move(copy)} {}

  State take_turn() override {
    copy_();
    return State::done;
  }

 private:
  std::function<void()> copy_;
};

void enqueue_copy(cudaStream_t stream, cudaGraphNodeType type, std::function<void()> copy) {
  enqueue(stream, type, [copy = std::move(copy)](Random seed, int /*device*/) {
    return std::make_unique<Copy>(seed, copy);
  });
}

class WaitForValue final : public Task {
 public:
  WaitForValue(Random seed, int device, Cell cell, std::uint64_t least)
      : Task{seed}, device_{device}, cell_{cell}, least_{least} {}

  State take_turn() override { return wake() ? State::done : State::waiting; }
  bool wake() override { return static_cast<std::int64_t>(cell_.read() - least_) >= 0; }

  std::string describe() override {
    return fmt::format("GPU {}: a stream waits until {:#x} holds {} or more\n", device_,
                       cell_.address, least_);
  }

 private:
  int device_;
  Cell cell_;
  std::uint64_t least_;
};

bool overruns(const std::optional<Allocation>& memory, const void* address, std::size_t bytes) {
  return memory && !memory->contains(reinterpret_cast<std::uintptr_t>(address), bytes);
}

}  // namespace

void ccl::emulator::register_kernel(const void* kernel, KernelSignature signature) {
  const std::lock_guard lock{handles_mutex};
  signatures().emplace(kernel, std::move(signature));
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  signature_of(kernel);
  *attributes = {};
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             std::size_t shared_bytes, cudaStream_t stream) {
  static std::atomic<std::uint64_t> launches = 0;
  if (grid.y * grid.z * block.y * block.z != 1 || shared_bytes != 0)
    fail("only launches in one dimension and without dynamic shared memory are emulated");
  if (grid.x == 0 || block.x == 0 || block.x > 1024) return failure(cudaErrorInvalidConfiguration);
  if (device_of(stream) != host_thread.device) return failure(cudaErrorInvalidResourceHandle);
  const KernelSignature& signature = signature_of(kernel);
  const auto launch =
      std::make_shared<Launch>(Launch{kernel, signature.call, grid.x, block.x, {}, ++launches});
  for (const std::size_t bytes : signature.parameter_bytes) {
    const auto* const first = static_cast<const std::byte*>(*arguments++);
    launch->arguments.emplace_back(first, first + bytes);
  }
  enqueue(stream, cudaGraphNodeTypeKernel, [launch](Random seed, int device) {
    return std::make_unique<Grid>(launch, seed, device);
  });
  return cudaSuccess;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  if (config->numAttrs != 0) fail("no attribute of a launch is emulated");
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, arguments,
                          config->dynamicSmemBytes, config->stream);
}

/// As on a GPU, pageable memory has been read or written when it returns.
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  const auto target = AddressSpace::get().find(to);
  const auto source = AddressSpace::get().find(from);
  if (overruns(target, to, bytes) || overruns(source, from, bytes))
    return failure(cudaErrorInvalidValue);
  enqueue_copy(stream, cudaGraphNodeTypeMemcpy, [=] { std::memmove(to, from, bytes); });
  return target && source ? cudaSuccess : cudaStreamSynchronize(stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  const auto target = AddressSpace::get().find(to);
  if (!target || overruns(target, to, bytes)) return failure(cudaErrorInvalidValue);
  enqueue_copy(stream, cudaGraphNodeTypeMemset, [=] { std::memset(to, value, bytes); });
  return cudaSuccess;
}

CUresult cuStreamWaitValue64(CUstream stream, CUdeviceptr address, cuuint64_t value,
                             unsigned flags) {
  if (flags != CU_STREAM_WAIT_VALUE_GEQ) return CUDA_ERROR_NOT_SUPPORTED;
  // The runtime has no type for such a node.
  enqueue(stream, cudaGraphNodeTypeEmpty, [=](Random seed, int device) {
    return std::make_unique<WaitForValue>(seed, device, Cell{address, 8}, value);
  });
  return CUDA_SUCCESS;
}
