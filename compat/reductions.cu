// Compiled once for each type, which CCL_COMPAT_TYPE names.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <type_traits>

#include "operation.hpp"

namespace compat {
namespace {

/// The types, in the order of ncclDataType_t.
using Types =
    std::tuple<std::int8_t, std::uint8_t, std::int32_t, std::uint32_t, std::int64_t, std::uint64_t,
               __half, float, double, __nv_bfloat16, __nv_fp8_e4m3, __nv_fp8_e5m2>;
using Value = std::tuple_element_t<CCL_COMPAT_TYPE, Types>;

/// The type in which a value is multiplied. Integers wrap.
template <class T>
using Wide = std::conditional_t<std::is_integral_v<T>, std::uint64_t,
                                std::conditional_t<std::is_same_v<T, double>, double, float>>;

template <class T>
struct Multiply {
  const T* factor;
  __device__ T operator()(T value) const {
    return static_cast<T>(static_cast<Wide<T>>(value) * static_cast<Wide<T>>(*factor));
  }
};

template <class T>
struct Divide {
  int divisor;
  __device__ T operator()(T value) const {
    return static_cast<T>(value / static_cast<std::common_type_t<T, int>>(divisor));
  }
};

template <class T, class Function>
__global__ void transform_kernel(const T* in, T* out, std::size_t count, Function function) {
  const std::size_t threads = std::size_t{gridDim.x} * blockDim.x;
  for (std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += threads)
    out[i] = function(in[i]);
}

template <class T, class Function>
void transform(std::span<const T> in, T* out, Function function, const Operation& operation) {
  if (in.empty()) return;
  constexpr std::size_t threads = 256;
  const OnDevice on_device{operation.device};
  const T* from = in.data();
  std::size_t count = in.size();
  void* arguments[] = {&from, &out, &count, &function};
  const auto blocks = static_cast<unsigned>(std::min<std::size_t>(count / threads + 1, 1024));
  check_cuda(cudaLaunchKernel(&transform_kernel<T, Function>, blocks, threads, arguments, 0,
                              operation.stream),
             "launch a kernel");
}

template <class T>
class Reduction {
 public:
  static void issue(const Operation& operation, FollowUps& later) {
    Reduction{operation, later}.run();
  }

  static void load_kernels() {
    cudaFuncAttributes unused{};
    check_cuda(cudaFuncGetAttributes(&unused, &transform_kernel<T, Multiply<T>>),
               "load ccl's kernels (were they built for this GPU?)");
    if constexpr (std::is_integral_v<T>)
      check_cuda(cudaFuncGetAttributes(&unused, &transform_kernel<T, Divide<T>>), "load a kernel");
  }

 private:
  Reduction(const Operation& operation, FollowUps& later)
      : operation_{operation},
        later_{later},
        comm_{*operation.comm},
        in_{reinterpret_cast<const T*>(operation.in.data()), operation.in.size() / sizeof(T)},
        out_{reinterpret_cast<T*>(operation.out.data()), operation.out.size() / sizeof(T)} {}

  void run() {
    switch (operation_.op) {
      case ncclSum:
        return sum();
      case ncclProd:
        return reduce(ccl::prod);
      case ncclMax:
        return reduce(ccl::max);
      case ncclMin:
        return reduce(ccl::min);
      case ncclAvg:
        return average();
      default:
        return multiply_and_sum(*operation_.multiplier);
    }
  }

  template <class Op>
  void reduce(Op op) {
    if (operation_.kind == Kind::all_reduce)
      return comm_.all_reduce(in_, out_, op, operation_.stream, no_location);
    if (operation_.kind == Kind::reduce)
      return comm_.reduce(in_, out_, op, operation_.root, operation_.stream, no_location);
    comm_.reduce_scatter(in_, out_, op, operation_.stream, no_location);
  }

  /// Any reduction can be pairwise, up a tree. The sums of inference have faster kernels for it.
  void sum() {
    if constexpr (!std::is_integral_v<T> && (sizeof(T) == 2 || sizeof(T) == 4)) {
      if (operation_.pairwise) return reduce(ccl::reproducible(ccl::sum, ccl::Order::pairwise));
    }
    reduce(ccl::sum);
  }

  /// NCCL divides an integer sum that has wrapped, where ccl::avg would give the true mean.
  void average() {
    if constexpr (std::is_integral_v<T>) {
      reduce(ccl::sum);
      later_.emplace_back([operation = operation_, out = out_, divide = Divide<T>{comm_.size()}] {
        transform<T>(out, out.data(), divide, operation);
      });
    } else {
      reduce(ccl::avg);
    }
  }

  void multiply_and_sum(const Multiplier& multiplier) {
    if (multiplier.on_device == nullptr) {
      T factor{};
      std::memcpy(static_cast<void*>(&factor), multiplier.bits.data(), sizeof factor);
      return reduce(ccl::scaled_sum(static_cast<Wide<T>>(factor)));
    }
    // The factor is known only when the stream gets here.
    T* const products = allocate_for_this_call();
    transform(in_, products, Multiply<T>{static_cast<const T*>(multiplier.on_device)}, operation_);
    in_ = {products, in_.size()};
    reduce(ccl::scaled_sum(Wide<T>{1}));
  }

  T* allocate_for_this_call() {
    if (in_.empty()) return nullptr;
    const OnDevice on_device{operation_.device};
    void* memory = nullptr;
    check_cuda(cudaMallocAsync(&memory, in_.size_bytes(), operation_.stream),
               "allocate room for the products");
    const std::shared_ptr<void> owner{
        memory, [stream = operation_.stream](void* used) { (void)cudaFreeAsync(used, stream); }};
    later_.emplace_back([owner] {});
    return static_cast<T*>(memory);
  }

  const Operation& operation_;
  FollowUps& later_;
  Communicator& comm_;
  std::span<const T> in_;
  std::span<T> out_;
};

[[maybe_unused]] const Reductions registered = reductions_by_type[CCL_COMPAT_TYPE] =
    Reductions{&Reduction<Value>::issue, &Reduction<Value>::load_kernels};

}  // namespace
}  // namespace compat
