#pragma once

#include <fcntl.h>
#include <nccl.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "../support/catch.hpp"
#include "../support/environment.hpp"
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

inline constexpr std::chrono::seconds longest_wait{15};

/// False if it does not come true in time.
template <class Condition>
bool eventually(const Condition& condition) {
  const auto deadline = std::chrono::steady_clock::now() + longest_wait;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds{5});
  }
  return true;
}

inline ncclResult_t state_after(ncclComm_t comm, ncclResult_t passing) {
  eventually([&] { return state_of(comm) != passing; });
  return state_of(comm);
}

/// Keeps what the process writes to standard error while it lives.
class CapturedErrors {
 public:
  CapturedErrors() {
    const int file = ::open(folder_.path("errors").c_str(), O_WRONLY | O_CREAT | O_APPEND, 0600);
    ::dup2(file, STDERR_FILENO);
    ::close(file);
  }
  CapturedErrors(const CapturedErrors&) = delete;
  CapturedErrors& operator=(const CapturedErrors&) = delete;
  ~CapturedErrors() {
    ::dup2(original_, STDERR_FILENO);
    ::close(original_);
  }

  [[nodiscard]] std::string text() const { return folder_.read("errors"); }

  [[nodiscard]] bool come_to_say(const std::string& words) const {
    return eventually([&] { return text().find(words) != std::string::npos; });
  }

 private:
  TemporaryDirectory folder_;
  int original_ = ::dup(STDERR_FILENO);
};

inline int occurrences(const std::string& text, const std::string& words) {
  int count = 0;
  for (std::size_t at = text.find(words); at != text.npos; at = text.find(words, at + 1)) ++count;
  return count;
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

  [[nodiscard]] std::size_t index() const { return static_cast<std::size_t>(number); }
  [[nodiscard]] cudaStream_t stream() const { return stream_.get(); }
  [[nodiscard]] void* in() const { return memory_.get(); }
  [[nodiscard]] void* out() const { return static_cast<std::byte*>(in()) + room; }

  /// Starts a sum of one float.
  [[nodiscard]] ncclResult_t add() const {
    return ncclAllReduce(in(), out(), 1, ncclFloat, ncclSum, comm, stream());
  }

  [[nodiscard]] bool is_busy() const { return cudaStreamQuery(stream()) == cudaErrorNotReady; }

  void abort() { ok(ncclCommAbort(std::exchange(comm, nullptr))); }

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
    REQUIRE(eventually([this] { return !is_busy(); }));
    ok(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()));
    ok(cudaStreamSynchronize(stream()));
  }

  std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> stream_{nullptr, &cudaStreamDestroy};
  std::unique_ptr<void, decltype(&ncclMemFree)> memory_{nullptr, &ncclMemFree};
};

/// Three ranks that one thread drives.
struct Trio {
  NcclRank ranks[3]{NcclRank{0}, NcclRank{1}, NcclRank{2}};

  Trio() = default;
  Trio(const Trio&) = delete;
  Trio& operator=(const Trio&) = delete;
  /// Freeing memory would wait for ever for a call that a failed case has left pending.
  ~Trio() {
    for (NcclRank& rank : ranks) {
      if (rank.is_busy()) ncclCommAbort(std::exchange(rank.comm, nullptr));
    }
  }

  /// Gives each rank another communicator, and `others` those that they had.
  void swap(std::array<ncclComm_t, 3>& others) {
    for (NcclRank& rank : ranks) std::swap(rank.comm, others.at(rank.index()));
  }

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
    together([](NcclRank& rank) { return rank.comm == nullptr ? ncclSuccess : rank.add(); });
    std::vector<float> sums;
    for (const NcclRank& rank : ranks) {
      if (rank.comm != nullptr) sums.push_back(rank.read<float>(1)[0]);
    }
    CHECK(sums == expected);
  }
};

}  // namespace ccl::testing
