#pragma once

#include <ccl/cuda.cuh>
#include <ccl/detail/comm/thread_job.hpp>
#include <ccl/detail/cuda/runtime.hpp>
#include <map>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "../support/internals.hpp"

// Ranks that share a GPU deadlock if one allocates or frees while another's kernel waits for it, so
// every rank gets all its memory before the first call and frees it after the last.
namespace ccl::testing {

using GpuCommunicator = Communicator<CudaStack>;

/// Whether the kernels run on the CPU, in tests/emulator. Tests then use smaller sizes.
#if defined(CCL_EMULATOR)
inline constexpr bool is_emulated = true;
#else
inline constexpr bool is_emulated = false;
#endif

inline void must(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error{cudaGetErrorString(status)};
}

/// Ranks cannot use Catch2's macros, which are not thread-safe.
inline void expect(bool condition, const std::string& what) {
  if (!condition) throw std::runtime_error{"expected " + what};
}

inline bool has_gpu() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
}

inline std::string first_visible_gpu() {
  const char* const listed = std::getenv("CUDA_VISIBLE_DEVICES");
  const std::string all = listed != nullptr ? listed : "0";
  return all.substr(0, all.find(','));
}

/// For a rank that is a process.
inline void select_gpu() {
  int count = 0;
  must(cudaGetDeviceCount(&count));
  must(cudaSetDevice(local_rank() % count));
}

template <class Handle, auto Destroy>
using Owned = std::unique_ptr<Handle, detail::CudaDeleter<Destroy>>;
using Graph = Owned<CUgraph_st, &cudaGraphDestroy>;
using Replay = Owned<CUgraphExec_st, &cudaGraphExecDestroy>;

static __global__ void do_nothing() {}

/// A stream that has run a kernel, from a stock that is made at once and kept. A new stream's first
/// kernel can queue behind another stream's, which ranks that share a GPU do not survive.
class SeasonedStream {
 public:
  SeasonedStream() {
    int device = 0;
    must(cudaGetDevice(&device));
    static auto& stocks = *new std::map<int, std::vector<cudaStream_t>>;
    std::vector<cudaStream_t>& stock = stocks[device];
    // Streams get hardware queues in order of creation, so two batches could share some.
    for (int left = stock.empty() ? 16 : 0; left > 0; --left) {
      must(cudaStreamCreateWithFlags(&stock.emplace_back(), cudaStreamNonBlocking));
      must(cudaLaunchKernel(detail::kernel_address(&do_nothing), 1, 1, nullptr, 0, stock.back()));
      must(cudaStreamSynchronize(stock.back()));
    }
    loan_ = {stock.back(), {&stock}};
    stock.pop_back();
  }

  [[nodiscard]] cudaStream_t get() const { return loan_.get(); }

 private:
  struct GiveBack {
    std::vector<cudaStream_t>* stock;
    void operator()(cudaStream_t stream) const { stock->push_back(stream); }
  };

  std::unique_ptr<CUstream_st, GiveBack> loan_{nullptr, {nullptr}};
};

/// A stream and some memory on the current device. Only the main thread makes and destroys them.
class Workbench {
 public:
  explicit Workbench(std::size_t bytes) : bytes_{bytes} {
    void* memory = nullptr;
    must(cudaMalloc(&memory, bytes));
    memory_.reset(memory);
  }

  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }
  [[nodiscard]] std::span<std::byte> bytes() const {
    return {static_cast<std::byte*>(memory_.get()), bytes_};
  }

  /// `count` elements from element `first` on.
  template <class T>
  [[nodiscard]] std::span<T> span(std::size_t count, std::size_t first = 0) const {
    expect((first + count) * sizeof(T) <= bytes_, "the buffer to fit the workbench");
    return {static_cast<T*>(memory_.get()) + first, count};
  }

  template <class T>
  std::span<T> upload(const std::vector<T>& values, std::size_t first = 0) const {
    const std::span<T> target = span<T>(values.size(), first);
    copy(target.data(), values.data(), target.size_bytes());
    return target;
  }

  template <class T>
  [[nodiscard]] std::vector<T> download(std::span<T> source) const {
    std::vector<T> values(source.size());
    copy(values.data(), source.data(), source.size_bytes());
    return values;
  }

  void wait() const { must(cudaStreamSynchronize(stream())); }

  template <class Calls>
  [[nodiscard]] Graph capture(const Calls& calls) const {
    must(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal));
    const auto end = [this] {
      cudaGraph_t graph = nullptr;
      must(cudaStreamEndCapture(stream(), &graph));
      return Graph{graph};
    };
    try {
      calls();
    } catch (const Error&) {
      (void)end();
      throw;
    }
    return end();
  }

  /// Uploads it too. A first launch that has to do that can hold up another rank's stream.
  [[nodiscard]] Replay instantiate(const Graph& graph) const {
    cudaGraphExec_t replay = nullptr;
    must(cudaGraphInstantiate(&replay, graph.get()));
    Replay owned{replay};
    must(cudaGraphUpload(replay, stream()));
    wait();
    return owned;
  }

  void launch(const Replay& replay) const { must(cudaGraphLaunch(replay.get(), stream())); }

 private:
  /// A copy of pageable memory holds a lock of the driver's while it waits for the stream.
  void copy(void* to, const void* from, std::size_t bytes) const {
    wait();
    must(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()));
    wait();
  }

  std::size_t bytes_;
  Owned<void, &cudaFree> memory_;
  SeasonedStream stream_;
};

/// One for each rank, on the device that `run_local` gives it.
inline std::vector<Workbench> make_benches(int ranks, std::size_t bytes) {
  int devices = 0;
  must(cudaGetDeviceCount(&devices));
  std::vector<Workbench> benches;
  for (int rank = 0; rank < ranks; ++rank) {
    const detail::DeviceScope scope{rank % devices};
    benches.emplace_back(bytes);
  }
  return benches;
}

inline Config patient(Config config = {}) {
  config.timeout = config.timeout.value_or(std::chrono::seconds{10});
  return config;
}

/// A failed communicator explains wrong data.
inline std::string failure_of(const GpuCommunicator& comm) {
  try {
    comm.check();
  } catch (const Error& error) {
    return std::string{", after: "} + error.what();
  }
  return {};
}

/// Runs `body(comm, bench)` on threads. With several `hosts`, ranks are dealt to them in turn.
template <class Body>
void run_on_gpus(int ranks, std::size_t bytes, const Body& body, const Config& config = {},
                 int hosts = 1, const detail::Plan& plan = {}) {
  const std::vector<Workbench> benches = make_benches(ranks, bytes);
  const auto bootstraps = InProcessBootstrap::create(ranks);
  int devices = 0;
  must(cudaGetDeviceCount(&devices));
  detail::FirstCause failures;
  const auto rank_main = [&](int rank) {
    Config own = patient(config);
    if (hosts > 1) own.hostid = detail::text("host{}", rank % hosts);
    GpuCommunicator comm;
    failures.watch([&] {
      must(cudaSetDevice(rank % devices));
      comm = ccl::testing::join_with_plan<CudaStack>(detail::item(bootstraps, rank), own, plan);
      try {
        body(comm, detail::item(benches, rank));
      } catch (const Error&) {
        throw;
      } catch (const std::runtime_error& symptom) {
        throw std::runtime_error{symptom.what() + failure_of(comm)};
      }
    });
  };
  expect(!detail::run_in_parallel(ranks, rank_main), "the threads to start");
  failures.rethrow();
}

/// The error that `calls` ends in, on the host or on the stream.
template <class Calls>
Error error_of(GpuCommunicator& comm, const Workbench& bench, const Calls& calls) {
  try {
    calls();
    bench.wait();
    comm.check();
  } catch (const Error& error) {
    bench.wait();
    return error;
  }
  throw std::runtime_error{detail::text("expected an error on rank {}", comm.rank())};
}

}  // namespace ccl::testing

#define CCL_NEEDS_GPU() \
  if (!::ccl::testing::has_gpu()) CCL_SKIP("there is no GPU")
