#include "device_ccl.hpp"

#include <ccl/cuda.cuh>
#include <stdexcept>

namespace bench {
namespace {

class CudaCcl final : public DeviceCcl {
 public:
  CudaCcl(const ccl::UniqueId& id, Position place, const ccl::Config& config)
      : comm_{id, place.rank, place.ranks, config} {}

  void enqueue(const Call& call, bool bfloat16, cudaStream_t stream) override {
    if (call.kind != Kind::all_reduce && call.kind != Kind::reduce_scatter)
      return move_data<float>(comm_, call, stream);
    if (!bfloat16) return reduce_data<float>(comm_, call, ccl::sum, stream);
// Each type has kernels of its own, which take most of the time to compile.
#if defined(BENCH_BFLOAT16)
    reduce_data<__nv_bfloat16>(comm_, call, ccl::sum, stream);
#else
    throw std::runtime_error{"+bf16 needs ccl-compare-cuda-bf16"};
#endif
  }

  void enqueue_norm([[maybe_unused]] const Call& call, [[maybe_unused]] const NormBuffers& norm,
                    [[maybe_unused]] cudaStream_t stream) override {
#if defined(BENCH_BFLOAT16)
    using T = __nv_bfloat16;
    const std::span<T> in = view_as<T>(call.in);
    comm_.all_reduce_rms_norm(in, std::span{static_cast<T*>(norm.residual), in.size()},
                              std::span{static_cast<const T*>(norm.weight), norm.length},
                              view_as<T>(call.out), norm_epsilon, stream);
#else
    throw std::runtime_error{"+bf16 needs ccl-compare-cuda-bf16"};
#endif
  }

  void check() const override { comm_.check(); }
  [[nodiscard]] std::string describe() const override { return comm_.describe(); }

 private:
  ccl::Communicator<ccl::CudaStack> comm_;
};

}  // namespace

std::unique_ptr<DeviceCcl> join_on_device(const ccl::UniqueId& id, Position place,
                                          const ccl::Config& config) {
  return std::make_unique<CudaCcl>(id, place, config);
}

}  // namespace bench
