// Tests of the emulator itself: it must show each fault that it claims to, and no other.

#include <csignal>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "../../kernels/prims/memory.cuh"
#include "../support/catch.hpp"
#include "../support/process.hpp"

namespace {

using namespace ccl::detail::kernels;
using ccl::testing::Process;

struct Memory {
  alignas(16) std::byte line[16];
  std::uint32_t data;
  alignas(64) std::uint32_t flags[2];
  alignas(64) std::uint32_t seen[2];
};

using Kernel = void (*)(Memory*);
using Outcomes = std::set<std::uint32_t>;

/// Pinned memory, which all GPUs and the test itself can access.
template <class T>
auto allocate(std::size_t count = 1) {
  T* memory = nullptr;
  REQUIRE(cudaHostAlloc(&memory, count * sizeof(T), 0) == cudaSuccess);
  return std::unique_ptr<T[], decltype(&cudaFreeHost)>{memory, &cudaFreeHost};
}

auto create_stream() {
  cudaStream_t stream = nullptr;
  REQUIRE(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess);
  return std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>{stream, &cudaStreamDestroy};
}

template <class T>
void launch(void (*kernel)(T*), unsigned blocks, unsigned threads, T* argument,
            cudaStream_t stream = nullptr) {
  void* arguments[] = {&argument};
  REQUIRE(cudaLaunchKernel(ccl::detail::kernel_address(kernel), blocks, threads, arguments, 0,
                           stream) == cudaSuccess);
}

/// Runs a kernel of two blocks many times. Returns what each run left in `seen`, as two digits.
std::vector<std::uint32_t> run_often(Kernel kernel, unsigned threads) {
  constexpr std::size_t runs = 500;
  const auto memory = allocate<Memory>(runs);
  std::vector<std::uint32_t> results;
  for (std::size_t run = 0; run < runs; ++run) {
    launch(kernel, 2, threads, &memory[run]);
    REQUIRE(cudaStreamSynchronize(nullptr) == cudaSuccess);
    results.push_back(10 * memory[run].seen[1] + memory[run].seen[0]);
  }
  return results;
}

Outcomes outcomes(Kernel kernel, unsigned threads = 1) {
  const std::vector<std::uint32_t> results = run_often(kernel, threads);
  return {results.begin(), results.end()};
}

__device__ void await(const std::uint32_t* flag) {
  while (load_relaxed(flag) == 0) {
  }
}

/// Block 0 writes data and then a flag. Block 1 waits for the flag and then reads the data.
template <bool PlainData, bool Releases, bool Acquires>
__global__ void pass_message(Memory* memory) {
  if (blockIdx.x == 0) {
    PlainData ? void(memory->data = 1) : store_relaxed(&memory->data, 1);
    if (Releases) fence();
    store_relaxed(&memory->flags[0], 1);
  } else {
    await(&memory->flags[0]);
    if (Acquires) fence();
    memory->seen[0] = PlainData ? memory->data : load_relaxed(&memory->data);
  }
}

TEST_CASE("a flag can overtake its data, unless a fence stands between them") {
  CHECK(outcomes(pass_message<true, false, true>) == Outcomes{0, 1});
  CHECK(outcomes(pass_message<false, false, true>) == Outcomes{0, 1});
  CHECK(outcomes(pass_message<true, true, true>) == Outcomes{1});
  CHECK(outcomes(pass_message<false, true, true>) == Outcomes{1});
}

TEST_CASE("a plain load can be stale if the reader does not acquire") {
  CHECK(outcomes(pass_message<true, true, false>).contains(0));
}

/// Thread 1 writes the data, and thread 0 releases it.
template <bool Barrier>
__global__ void release_for_block(Memory* memory) {
  if (blockIdx.x == 0) {
    if (threadIdx.x == 1) memory->data = 1;
    if (Barrier) __syncthreads();
    if (threadIdx.x == 1) return;
    fence();
    store_line(memory->line, 0, 0, 1);
  } else if (threadIdx.x == 0) {
    while (!load_line<true>(memory->line, 0).has(1)) {
    }
    memory->seen[0] = memory->data;
  }
}

TEST_CASE("a fence releases another thread's store only after a barrier") {
  CHECK(outcomes(release_for_block<false>, 2) == Outcomes{0, 1});
  CHECK(outcomes(release_for_block<true>, 2) == Outcomes{1});
}

/// The second warp writes the data and arrives at a barrier, at which the first one waits.
template <bool WritesFirst>
__global__ void release_for_warp(Memory* memory) {
  if (blockIdx.x == 0 && warp() == 1) {
    if (WritesFirst && lane() == 0) memory->data = 1;
    named_barrier<1, false>(64);
    if (!WritesFirst && lane() == 0) memory->data = 1;
  } else if (blockIdx.x == 0) {
    named_barrier<1, true>(64);
    if (lane() != 0) return;
    fence();
    store_line(memory->line, 0, 0, 1);
  } else if (threadIdx.x == 0) {
    while (!load_line<true>(memory->line, 0).has(1)) {
    }
    memory->seen[0] = memory->data;
  }
}

TEST_CASE("a fence releases only what another warp stored before it arrived at a barrier") {
  CHECK(outcomes(release_for_warp<false>, 64) == Outcomes{0, 1});
  CHECK(outcomes(release_for_warp<true>, 64) == Outcomes{1});
}

template <bool Fences>
__global__ void store_then_load(Memory* memory) {
  store_relaxed(&memory->flags[blockIdx.x], 1);
  if (Fences) fence();
  memory->seen[blockIdx.x] = load_relaxed(&memory->flags[1 - blockIdx.x]);
}

TEST_CASE("two blocks can both miss the other's store, unless both fence") {
  CHECK(outcomes(store_then_load<false>).contains(0));
  CHECK(!outcomes(store_then_load<true>).contains(0));
}

__global__ void watch_line(Memory* memory) {
  if (blockIdx.x == 0) return store_line(memory->line, 0, 0, 1);
  Line line{};
  while (line.low == 0 && line.high == 0) line = load_line(memory->line, 0);
  memory->seen[0] = line.low != 0 ? 1 : 0;
  memory->seen[1] = line.high != 0 ? 1 : 0;
}

TEST_CASE("the halves of a line arrive in any order") {
  CHECK(outcomes(watch_line) == Outcomes{1, 10, 11});
}

/// Each block leaves 1 in `seen` if the counter went back.
__global__ void watch_counter(Memory* memory) {
  constexpr std::uint32_t last = 20;
  for (std::uint32_t count = 0; count < last;) {
    if (blockIdx.x == 0) store_relaxed(&memory->data, ++count);
    const std::uint32_t found = load_relaxed(&memory->data);
    if (found < std::exchange(count, found)) memory->seen[blockIdx.x] = 1;
  }
}

TEST_CASE("stores to one word stay in order, for their own block and for others") {
  CHECK(outcomes(watch_counter) == Outcomes{0});
}

template <bool Barrier>
__global__ void share_value(Memory* memory) {
  std::uint32_t& value = shared_variable<std::uint32_t>();
  if (threadIdx.x == 0) value = 5 + blockIdx.x;
  if (Barrier) __syncthreads();
  if (threadIdx.x == 1) memory->seen[blockIdx.x] = value == 5 + blockIdx.x ? 1 : 0;
}

TEST_CASE("each block has its own shared memory, which needs a barrier") {
  CHECK(outcomes(share_value<false>, 2) == Outcomes{0, 1, 10, 11});
  CHECK(outcomes(share_value<true>, 2) == Outcomes{11});
}

__global__ void append_one(Memory* memory) { memory->data = 10 * memory->data + 1; }
__global__ void append_two(Memory* memory) { memory->data = 10 * memory->data + 2; }

TEST_CASE("a stream can overtake another, unless it waits for an event") {
  const bool waits = GENERATE(false, true);
  const auto memory = allocate<Memory>();
  const auto first = create_stream();
  const auto second = create_stream();
  cudaEvent_t event = nullptr;
  REQUIRE(cudaEventCreateWithFlags(&event, 0) == cudaSuccess);
  Outcomes orders;
  for (int run = 0; run < 500; ++run) {
    memory[0].data = 0;
    launch(append_one, 1, 1, &memory[0], first.get());
    REQUIRE(cudaEventRecord(event, first.get()) == cudaSuccess);
    if (waits) REQUIRE(cudaStreamWaitEvent(second.get(), event, 0) == cudaSuccess);
    launch(append_two, 1, 1, &memory[0], second.get());
    for (cudaStream_t stream : {first.get(), second.get()})
      REQUIRE(cudaStreamSynchronize(stream) == cudaSuccess);
    orders.insert(memory[0].data);
  }
  CHECK(cudaEventDestroy(event) == cudaSuccess);
  CHECK((waits ? orders == Outcomes{12} : orders.contains(21)));
}

/// Waits for a count in the first word, and passes it on to the next, plus one.
__global__ void relay(std::uint32_t* words) {
  if (threadIdx.x == 0) await(&words[0]);
  __syncthreads();
  if (threadIdx.x == 0) store_relaxed(&words[1], load_relaxed(&words[0]) + 1);
}

TEST_CASE("kernels on 1,024 GPUs", "[.][many_gpus]") {
  constexpr int gpus = 1024;
  const auto words = allocate<std::uint32_t>(gpus + 1);
  words[0] = 1;
  // All the others are waiting when the first one starts.
  for (int gpu = gpus - 1; gpu >= 0; --gpu) {
    REQUIRE(cudaSetDevice(gpu) == cudaSuccess);
    launch(relay, 1, 32, &words[static_cast<std::size_t>(gpu)]);
  }
  REQUIRE(cudaSetDevice(gpus - 1) == cudaSuccess);
  REQUIRE(cudaStreamSynchronize(nullptr) == cudaSuccess);
  CHECK(words[gpus] == gpus + 1);
}

TEST_CASE("a kernel that prints its outcomes", "[.][outcomes]") {
  for (const std::uint32_t result : run_often(watch_line, 1)) std::printf("%u ", result);
}

TEST_CASE("a kernel that hangs", "[.][hang]") {
  const auto words = allocate<std::uint32_t>(2);
  launch(relay, 1, 32, &words[0]);
  cudaStreamSynchronize(nullptr);
}

/// Its stores keep the thread from being suspended for polling.
__global__ void count_while_waiting(Memory* memory) {
  for (std::uint32_t count = 0; load_relaxed(&memory->flags[0]) == 0; ++count)
    store_relaxed(&memory->data, count);
}

TEST_CASE("a kernel that hangs and keeps storing", "[.][busy_hang]") {
  const auto memory = allocate<Memory>();
  launch(count_while_waiting, 1, 1, &memory[0]);
  cudaStreamSynchronize(nullptr);
}

/// The last block to start lets all go on.
__global__ void meet(Memory* memory) {
  if (threadIdx.x != 0) return;
  if (atomicAdd_system(&memory->data, 1) == gridDim.x - 1) store_relaxed(&memory->flags[0], 1);
  await(&memory->flags[0]);
}

TEST_CASE("blocks that must all run at once", "[.][three_blocks]") {
  const auto memory = allocate<Memory>();
  launch(meet, 3, 512, &memory[0]);
  CHECK(cudaStreamSynchronize(nullptr) == cudaSuccess);
}

TEST_CASE("a kernel that runs past its buffer", "[.][overrun]") {
  const auto words = allocate<std::uint32_t>(1);
  words[0] = 1;
  launch(relay, 1, 1, &words[0]);
  cudaStreamSynchronize(nullptr);
}

TEST_CASE("a kernel that uses the memory of another GPU", "[.][no_peer_access]") {
  Memory* memory = nullptr;
  REQUIRE(cudaMalloc(&memory, sizeof(Memory)) == cudaSuccess);
  REQUIRE(cudaSetDevice(1) == cudaSuccess);
  launch(append_one, 1, 1, memory);
  cudaStreamSynchronize(nullptr);
}

__global__ void expect_one_thread(Memory* /*memory*/) { invariant(threadIdx.x == 0); }

TEST_CASE("a kernel that breaks an invariant", "[.][invariant]") {
  launch<Memory>(expect_one_thread, 1, 2, nullptr);
  cudaStreamSynchronize(nullptr);
}

/// Runs a hidden case in a process of its own, and returns what that printed.
std::string output_of(const std::string& tag, int status,
                      const ccl::testing::Environment& settings = {}) {
  Process child{std::filesystem::read_symlink("/proc/self/exe"), {tag}, settings};
  const auto found = child.wait();
  CAPTURE(child.output());
  CHECK(found == status);
  return child.output();
}

void check_failure(const std::string& tag, const std::vector<std::string>& phrases,
                   const ccl::testing::Environment& settings = {}) {
  const std::string output = output_of(tag, 128 + SIGABRT, settings);
  CAPTURE(output);
  for (const std::string& phrase : phrases) CHECK(output.find(phrase) != std::string::npos);
}

TEST_CASE("a seed repeats a run, and another seed gives another") {
  const std::string first = output_of("[outcomes]", 0, {{"TEST_SEED", "1"}});
  CHECK(output_of("[outcomes]", 0, {{"TEST_SEED", "1"}}) == first);
  CHECK(output_of("[outcomes]", 0, {{"TEST_SEED", "2"}}) != first);
}

TEST_CASE("a hang is a failure that gives the seed and says who waits where") {
  check_failure("[hang]",
                {"TEST_SEED=7", "GPU 0, launch 1, block 0 of 1", "31 wait for others",
                 "thread 0 reads 0x0", "at litmus_test.cu:"},
                {{"TEST_SEED", "7"}, {"EMULATOR_HANG_MS", "50"}});
  check_failure("[busy_hang]", {"have hung", "at litmus_test.cu:"}, {{"EMULATOR_HANG_MS", "50"}});
}

TEST_CASE("a block starts only when the GPU has room for it") {
  output_of("[three_blocks]", 0, {{"EMULATOR_SMS", "3"}});
  check_failure("[three_blocks]", {"1 of 3 blocks wait for a free multiprocessor"},
                {{"EMULATOR_SMS", "2"}, {"EMULATOR_HANG_MS", "50"}});
}

TEST_CASE("an access that a GPU could not make is a failure") {
  check_failure("[overrun]", {"a store of 4 bytes", "outside of device memory"});
  check_failure("[no_peer_access]", {"GPU 1", "this GPU has no access to"});
}

TEST_CASE("a broken invariant is a failure that names the thread and the line") {
  check_failure("[invariant]", {"thread 1: an invariant does not hold", "at litmus_test.cu:"});
}

TEST_CASE("kernels on 1,024 GPUs can wait for each other") {
  output_of("[many_gpus]", 0, {{"EMULATOR_GPUS", "1024"}});
}

}  // namespace
