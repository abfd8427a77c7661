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

// The program's variants do without these kernels, and compile sooner.
#if !defined(BENCH_BFLOAT16) && CCL_FLAG_DELAY_NS == 0
  void enqueue(const Call& call, ccl::Order order, cudaStream_t stream) override {
    comm_.all_reduce(view_as<float>(call.in), view_as<float>(call.out),
                     ccl::reproducible(ccl::sum, order), stream);
  }

  void enqueue(const Call& call, std::span<std::size_t> sent, std::span<std::size_t> received,
               cudaStream_t stream) override {
    comm_.all_to_all_v(view_as<float>(call.in), ccl::on_device(sent), view_as<float>(call.out),
                       ccl::on_device(received), stream);
  }
#else
  void enqueue(const Call& /*call*/, ccl::Order /*order*/, cudaStream_t /*stream*/) override {
    throw std::runtime_error{"+rank and +pairwise need ccl-compare-cuda"};
  }

  void enqueue(const Call& /*call*/, std::span<std::size_t> /*sent*/,
               std::span<std::size_t> /*received*/, cudaStream_t /*stream*/) override {
    throw std::runtime_error{"+device needs ccl-compare-cuda"};
  }
#endif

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
