#pragma once

#include <nccl.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "../support/catch.hpp"
#include "../support/skip.hpp"

#define CCL_COMPAT_NEEDS_GPU() \
  if (int count = 0; cudaGetDeviceCount(&count) != cudaSuccess || count == 0) CCL_SKIP("no GPU")

namespace ccl::testing {

inline void ok(ncclResult_t result) {
  INFO(ncclGetLastError(nullptr));
  REQUIRE(result == ncclSuccess);
}

inline void ok(cudaError_t status) { REQUIRE(status == cudaSuccess); }

inline void refused(ncclResult_t result, ncclResult_t code, const std::string& cause) {
  const std::string message = ncclGetLastError(nullptr);
  CAPTURE(message, cause);
  CHECK(result == code);
  CHECK(message.find(cause) != std::string::npos);
}

inline ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state = ncclNumResults;
  ok(ncclCommGetAsyncError(comm, &state));
  return state;
}

inline ncclResult_t state_after(ncclComm_t comm, ncclResult_t passing) {
  while (state_of(comm) == passing) std::this_thread::sleep_for(std::chrono::milliseconds{5});
  return state_of(comm);
}

/// A rank on device 0, with a stream and two buffers.
class NcclRank {
 public:
  explicit NcclRank(int own) : number{own} {
    cudaStream_t made = nullptr;
    ok(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking));
    stream_.reset(made);
    void* memory = nullptr;
    ok(ncclMemAlloc(&memory, 2 * room));
    memory_.reset(memory);
    ok(cudaMemsetAsync(memory, 0, 2 * room, made));
    ok(cudaStreamSynchronize(made));
  }
  NcclRank(const NcclRank&) = delete;
  NcclRank& operator=(const NcclRank&) = delete;
  ~NcclRank() { ncclCommDestroy(comm); }

  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }
  [[nodiscard]] void* in() const { return memory_.get(); }
  [[nodiscard]] void* out() const { return static_cast<std::byte*>(in()) + room; }

  template <class T>
  void write(const std::vector<T>& values) const {
    copy(in(), values.data(), values.size() * sizeof(T));
  }

  template <class T>
  [[nodiscard]] std::vector<T> read(std::size_t count) const {
    std::vector<T> values(count);
    copy(values.data(), out(), count * sizeof(T));
    return values;
  }

  static constexpr std::size_t room = 1 << 20;
  int number;
  ncclComm_t comm = nullptr;

 private:
  void copy(void* to, const void* from, std::size_t bytes) const {
    ok(cudaStreamSynchronize(stream()));
    ok(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()));
    ok(cudaStreamSynchronize(stream()));
  }

  std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> stream_{nullptr, &cudaStreamDestroy};
  std::unique_ptr<void, decltype(&ncclMemFree)> memory_{nullptr, &ncclMemFree};
};

/// Three ranks that one thread drives.
struct Trio {
  NcclRank ranks[3]{NcclRank{0}, NcclRank{1}, NcclRank{2}};

  void join() {
    ncclUniqueId id;
    ok(ncclGetUniqueId(&id));
    together([&](NcclRank& rank) { return ncclCommInitRank(&rank.comm, 3, id, rank.number); });
  }

  template <class Call>
  void together(const Call& call) {
    ok(ncclGroupStart());
    for (NcclRank& rank : ranks) ok(call(rank));
    ok(ncclGroupEnd());
  }

  /// Each rank that has a communicator contributes its number plus one.
  void check_sums(const std::vector<float>& expected) {
    for (const NcclRank& rank : ranks) rank.write<float>({static_cast<float>(rank.number + 1)});
    together([](NcclRank& rank) {
      if (rank.comm == nullptr) return ncclSuccess;
      return ncclAllReduce(rank.in(), rank.out(), 1, ncclFloat, ncclSum, rank.comm, rank.stream());
    });
    std::vector<float> sums;
    for (const NcclRank& rank : ranks) {
      if (rank.comm != nullptr) sums.push_back(rank.read<float>(1)[0]);
    }
    CHECK(sums == expected);
  }
};

}  // namespace ccl::testing
