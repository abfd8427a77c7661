#include <latch>
#include <thread>

#include "../support/catch.hpp"
#include "../support/own_ranks.hpp"
#include "../support/skip.hpp"
#include "floats.cuh"

using namespace ccl::testing;
using namespace std::chrono_literals;
using ccl::Errc;
using ccl::detail::text;

namespace {

using View = ccl::DeviceView<float>;
constexpr std::size_t window_room = 1 << 16;

/// Each block passes its part round the ring, and adds 1 at each hop. The buffer has two halves:
/// the parts, and an inbox for them.
__global__ void pass_round(View view, int hops) {
  const std::size_t half = view.count() / 2;
  const std::size_t length = half / gridDim.x;
  const std::size_t first = blockIdx.x * length;
  const int next = (view.rank() + 1) % view.size();
  const int previous = (view.rank() + view.size() - 1) % view.size();
  float* const own = view.buffer(view.rank()) + first;
  for (int hop = 0; hop < hops; ++hop) {
    view.put(next, half + first, own, length);
    view.signal(next);
    if (!view.wait(previous)) return;
    for (std::size_t i = threadIdx.y * blockDim.x + threadIdx.x; i < length;
         i += blockDim.x * blockDim.y)
      own[i] = own[half + i] + 1;
    if (!view.barrier()) return;
  }
}

/// Rank 1 writes between a signal and a barrier, and rank 0 reads between the barrier and its wait.
__global__ void signal_across_barrier(View view, int /*unused*/) {
  if (view.rank() == 1) {
    view.signal(0);
    __nanosleep(1'000'000);
    view.buffer(0)[threadIdx.x] = 5;
  }
  if (!view.barrier() || view.rank() != 0) return;
  view.buffer(0)[threadIdx.x] += 1;
  if (view.wait(1)) view.buffer(0)[threadIdx.x] += 1;
}

/// Counts the waits that fail, in the last element.
__global__ void put_and_wait(View view, int peer) {
  view.put(peer, 2, view.buffer(view.rank()), 2);
  const int failed = (view.wait(peer) ? 0 : 1) + (view.barrier() ? 0 : 1);
  if (threadIdx.x == 0 && blockIdx.x == 0)
    view.buffer(view.rank())[view.count() - 1] = static_cast<float>(failed);
}

/// A first launch would wait for the other ranks' kernels.
void load_kernels() {
  int devices = 0;
  must(cudaGetDeviceCount(&devices));
  for (int device = 0; device < devices; ++device) {
    const ccl::detail::DeviceScope scope{device};
    for (const auto kernel : {&pass_round, &signal_across_barrier, &put_and_wait}) {
      cudaFuncAttributes attributes{};
      must(cudaFuncGetAttributes(&attributes, ccl::detail::kernel_address(kernel)));
    }
  }
}

void launch(void (*kernel)(View, int), dim3 grid, dim3 block, const Workbench& bench, View view,
            int argument) {
  std::array<void*, 2> arguments{&view, &argument};
  must(cudaLaunchKernel(ccl::detail::kernel_address(kernel), grid, block, arguments.data(), 0,
                        bench.stream()));
}

/// The parts of an odd length are not aligned, and the others are.
void run_ring(GpuCommunicator& comm, const Workbench& bench, std::size_t length, dim3 block) {
  constexpr int blocks = 3;
  constexpr int hops = 2;
  const std::size_t half = blocks * length;
  const std::span<float> buffer = filled(bench, 2 * half, 100 * comm.rank(), 64);
  const ccl::Window<float> window = comm.register_window(buffer);
  const auto call = [&] { launch(&pass_round, blocks, block, bench, window.view(), hops); };
  const Replay replay = bench.instantiate(bench.capture(call));
  comm.barrier();
  bench.launch(replay);
  call();
  comm.barrier(bench.stream());
  bench.launch(replay);
  const int origin = (comm.rank() + 3 * hops * (comm.size() - 1)) % comm.size();
  expect_all(bench, buffer.first(half), 100 * origin + 3 * hops);
  comm.check();
  comm.barrier();
}

}  // namespace

TEST_CASE("a user's kernel puts, signals and waits through a window, also in a graph") {
  CCL_NEEDS_GPU();
  load_kernels();
  const int ranks = GENERATE(1, 2, 5);
  CAPTURE(ranks);
  REQUIRE_NOTHROW(
      run_on_gpus(ranks, window_room, [](GpuCommunicator& comm, const Workbench& bench) {
        run_ring(comm, bench, 600, is_emulated ? dim3{64} : dim3{16, 4});
        run_ring(comm, bench, 37, 2);
      }));
}

TEST_CASE("a window's barrier does not take a signal for an arrival") {
  CCL_NEEDS_GPU();
  load_kernels();
  REQUIRE_NOTHROW(run_on_gpus(2, window_room, [](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> buffer = filled(bench, 32, 0);
    ccl::Window<float> window;
    ccl::group([&] {
      window = comm.register_window(buffer);
      expect(!window, "an empty window until the group ends");
    });
    launch(&signal_across_barrier, 1, 32, bench, window.view(), 0);
    expect_all(bench, buffer, comm.rank() == 0 ? 7 : 0);
    comm.barrier();
  }));
}

TEST_CASE("a rank of the test of a window between processes", "[.][window_rank]") {
  select_gpu();
  const Workbench bench{window_room};
  auto comm = GpuCommunicator::from_environment();
  REQUIRE_NOTHROW(run_ring(comm, bench, 100, 32));
  const ccl::Window<float> window = comm.register_window(filled(bench, 8, 0));
  if (comm.rank() == 1) {
    std::this_thread::sleep_for(100ms);
    std::_Exit(0);
  }
  const ccl::Error error =
      error_of(comm, bench, [&] { launch(&put_and_wait, 1, 32, bench, window.view(), 1); });
  CHECK(error.code() == Errc::peer_lost);
  CHECK(error.culprit() == 1);
}

TEST_CASE("a window works between processes, and a wait on it names one that dies") {
  CCL_NEEDS_GPU();
  for (Process& rank : start_ranks("[window_rank]", 2)) {
    const auto status = rank.wait();
    CAPTURE(rank.output());
    CHECK(status == 0);
  }
}

TEST_CASE("a wait on a window ends on abort, on a timeout, and when the peer leaves") {
  CCL_NEEDS_GPU();
  load_kernels();
  const Errc ending = GENERATE(Errc::aborted, Errc::timeout, Errc::peer_lost);
  std::latch registered{3};
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> buffer = filled(bench, 8, 0);
    const int line = __LINE__ + 1;
    const ccl::Window<float> window = comm.register_window(buffer);
    registered.arrive_and_wait();
    if (ending == Errc::timeout) comm.set_timeout(600ms);
    if (comm.rank() == 2) {
      if (ending == Errc::aborted) comm.abort();
      while (ending == Errc::timeout && !comm.status()) std::this_thread::sleep_for(10ms);
      return;
    }
    // Rank 0 waits for rank 1, which is not at fault.
    const ccl::Error error = error_of(
        comm, bench, [&] { launch(&put_and_wait, 2, 32, bench, window.view(), comm.rank() + 1); });
    expect_error(error, ending,
                 ending == Errc::aborted ? "rank 2" : text("window_test.cu:{}", line));
    expect(error.culprit() == 2, std::string{"rank 2 to be the culprit: "} + error.what());
    expect_all(bench, buffer.last(1), 2);
  };
  CAPTURE(ending);
  REQUIRE_NOTHROW(run_on_gpus(3, window_room, body));
}

TEST_CASE("a kernel that leaves a window's bounds fails the communicator, and writes nothing") {
  CCL_NEEDS_GPU();
  load_kernels();
  const auto [words, count, peer, blocks] = GENERATE(table<std::string, std::size_t, int, unsigned>(
      {{"named rank 2, but ranks go from 0 to 1", 4, 2, 1},
       {"put elements past the end of rank 0's buffer", 3, 0, 1},
       {"has more than 256 blocks", 4, 0, View::max_blocks + 1}}));
  std::latch registered{2};
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    const std::span<float> memory = filled(bench, 8, 10 + comm.rank());
    const ccl::Window<float> window = comm.register_window(memory.first(count));
    registered.arrive_and_wait();
    const ccl::Error error = error_of(comm, bench, [&] {
      if (comm.rank() == 1) launch(&put_and_wait, blocks, 1, bench, window.view(), peer);
      while (!comm.status()) std::this_thread::sleep_for(1ms);
    });
    expect_error(error, Errc::aborted, "a kernel of rank 1 " + words);
    if (comm.rank() == 0) expect_all(bench, memory, 10);
  };
  CAPTURE(words);
  REQUIRE_NOTHROW(run_on_gpus(2, window_room, body));
}

TEST_CASE("where there can be no window, all ranks are told why and can go on") {
  CCL_NEEDS_GPU();
  const auto [words, p2p_disable, hosts] = GENERATE(table<std::string, bool, int>(
      {{"ranks 0 and 1 have none", true, 1},
       {"ranks 0 and 1 are on different hosts", false, 2},
       {"the buffer of rank 1 is not in the device memory", false, 1}}));
  const auto body = [&](GpuCommunicator& comm, const Workbench& bench) {
    std::vector<float> on_host(small);
    const std::span<float> data = filled(bench, small, 1);
    const ccl::Error error = error_of(comm, bench, [&] {
      (void)comm.register_window(comm.rank() == 1 ? std::span{on_host} : data);
    });
    expect_error(error, Errc::invalid_argument, words);
    expect_error(error_of(comm, bench, [] { (void)ccl::Window<float>{}.view(); }),
                 Errc::invalid_argument, "the window is empty");
    comm.all_reduce(data, ccl::sum, bench.stream());
    expect_all(bench, data, 2);
  };
  CAPTURE(words);
  REQUIRE_NOTHROW(run_on_gpus(2, window_room, body, {.p2p_disable = p2p_disable}, hosts));
}

TEST_CASE("buffers of different sizes in a window are a mismatch") {
  CCL_NEEDS_GPU();
  REQUIRE_NOTHROW(run_on_gpus(3, window_room, [](GpuCommunicator& comm, const Workbench& bench) {
    const ccl::Error error = error_of(comm, bench, [&] {
      (void)comm.register_window(bench.span<float>(comm.rank() == 0 ? 9 : 8));
    });
    expect_error(error, Errc::mismatch, "rank 0 passes 9 x float32, but rank 1 passes 8 x float32");
  }));
}
