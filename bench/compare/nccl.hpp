#pragma once

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <limits>
#include <memory>
#include <stdexcept>
#include <string>

#include "../perf/calls.hpp"
#include "loaded_library.hpp"

namespace bench {

/// The NCCL calls that the comparison needs, of any version.
class Nccl {
 public:
  struct Id {
    std::array<char, 128> bytes;
  };
  /// Owns a communicator, an allocation or a window.
  using Handle = std::unique_ptr<void, std::function<void(void*)>>;

  /// Leaves a setting to NCCL.
  static constexpr int unset = std::numeric_limits<int>::min();

  explicit Nccl(const std::string& path) : library_{"NCCL", path} {}

  /// NCCL reads its host's identity once, so each host of a process needs a copy of the library.
  static Nccl as_host(const std::string& path, const std::string& host) {
    const std::filesystem::path copy = std::filesystem::temp_directory_path() /
                                       ("libnccl-" + std::to_string(::getpid()) + host + ".so");
    std::filesystem::copy_file(path, copy);
    const auto remove = [](const std::filesystem::path* file) { ::unlink(file->c_str()); };
    const std::unique_ptr<const std::filesystem::path, decltype(remove)> temporary{&copy, remove};
    Nccl nccl{copy};
    ::setenv("NCCL_HOSTID", host.c_str(), 1);
    (void)nccl.join(nccl.make_id(), 0, 1);
    ::unsetenv("NCCL_HOSTID");
    return nccl;
  }

  /// Returns 23203 for version 2.32.3.
  [[nodiscard]] int version_code() const {
    int code = 0;
    invoke(get_version_, &code);
    return code;
  }

  [[nodiscard]] std::string version() const {
    const int code = version_code();
    return std::to_string(code / 10000) + "." + std::to_string(code / 100 % 100) + "." +
           std::to_string(code % 100);
  }

  [[nodiscard]] Id make_id() const {
    Id id{};
    invoke(get_unique_id_, &id);
    return id;
  }

  /// Binds the current device.
  [[nodiscard]] Handle join(const Id& id, int rank, int size, int min_ctas = unset,
                            int max_ctas = unset) const {
    Config config{.min_ctas = min_ctas, .max_ctas = max_ctas};
    void* comm = nullptr;
    invoke(comm_init_rank_, &comm, size, id, rank, &config);
    return {comm, comm_destroy_.function};
  }

  /// Allocates memory that can become a window.
  [[nodiscard]] Handle allocate(std::size_t bytes) const {
    void* memory = nullptr;
    invoke(mem_alloc_, &memory, bytes);
    return {memory, mem_free_.function};
  }

  /// Every rank calls this. The window must be destroyed before the memory and the communicator.
  [[nodiscard]] Handle open_window(const Handle& comm, RawSpan memory) const {
    constexpr int symmetric_flag = 1;
    void* window = nullptr;
    invoke(window_register_, comm.get(), memory.data(), memory.size(), &window, symmetric_flag);
    // NCCL would go on in its default mode, and be reported under the wrong name.
    if (window == nullptr) throw std::runtime_error{"NCCL has no windows on this machine"};
    return {window, [close = window_deregister_.function, owner = comm.get()](void* own) {
              close(owner, own);
            }};
  }

  /// The elements are floats or bfloat16, and the op is the sum. An all_to_all_v has the counts
  /// that are sent, and then those that are received.
  void enqueue(const Handle& handle, const Call& call, bool bfloat16, cudaStream_t stream) const {
    constexpr int sum = 0;
    const int type = bfloat16 ? 9 : 7;
    const std::size_t element_size = bfloat16 ? 2 : 4;
    const std::size_t in_count = call.in.size() / element_size;
    const std::size_t out_count = call.out.size() / element_size;
    const void* in = call.in.data();
    void* out = call.out.data();
    void* comm = handle.get();
    switch (call.kind) {
      case Kind::all_reduce:
        return invoke(all_reduce_, in, out, in_count, type, sum, comm, stream);
      case Kind::reduce_scatter:
        return invoke(reduce_scatter_, in, out, out_count, type, sum, comm, stream);
      case Kind::all_gather:
        return invoke(all_gather_, in, out, in_count, type, comm, stream);
      case Kind::broadcast:
        return invoke(broadcast_, in, out, out_count, type, call.place.root, comm, stream);
      case Kind::all_to_all:
        return invoke(all_to_all_, in, out, in_count / static_cast<std::size_t>(call.place.ranks),
                      type, comm, stream);
      case Kind::all_to_all_v: {
        const std::size_t ranks = call.counts.size() / 2;
        std::size_t sent = 0;
        std::size_t received = 0;
        invoke(group_start_);
        for (std::size_t peer = 0; peer < ranks; ++peer) {
          invoke(send_, call.in.data() + sent * element_size, call.counts[peer], type,
                 static_cast<int>(peer), comm, stream);
          invoke(recv_, call.out.data() + received * element_size, call.counts[ranks + peer], type,
                 static_cast<int>(peer), comm, stream);
          sent += call.counts[peer];
          received += call.counts[ranks + peer];
        }
        return invoke(group_end_);
      }
      case Kind::sendrecv:
        invoke(group_start_);
        invoke(send_, in, in_count, type, call.place.next(), comm, stream);
        invoke(recv_, out, out_count, type, call.place.previous(), comm, stream);
        return invoke(group_end_);
      default:
        throw std::logic_error{"this collective is not compared with NCCL"};
    }
  }

 private:
  template <class Signature>
  using Entry = LoadedLibrary::Entry<Signature>;

  /// The `ncclConfig_t` of version 2.17. Later versions give their further fields the defaults.
  struct Config {
    std::size_t size = sizeof(Config);
    unsigned magic = 0xcafebeef;
    unsigned version = 21700;
    int blocking = unset;
    int cluster_size = unset;
    int min_ctas = unset;
    int max_ctas = unset;
    const char* net_name = nullptr;
  };

  template <class Signature, class... Values>
  void invoke(const Entry<Signature>& entry, const Values&... values) const {
    const int result = entry(values...);
    if (result == 0) return;
    throw std::runtime_error{std::string{entry.name} + ": " + get_error_string_.function(result) +
                             ": " + get_last_error_.function(nullptr)};
  }

  // NCCL's enums are ints here, and its handles `void*`.
  using Reducing = int(const void*, void*, std::size_t, int, int, void*, cudaStream_t);
  using Rooted = Reducing;
  using Moving = int(const void*, void*, std::size_t, int, void*, cudaStream_t);

  LoadedLibrary library_;
  Entry<int(int*)> get_version_{library_, "ncclGetVersion"};
  Entry<const char*(int)> get_error_string_{library_, "ncclGetErrorString"};
  Entry<const char*(void*)> get_last_error_{library_, "ncclGetLastError"};
  Entry<int(Id*)> get_unique_id_{library_, "ncclGetUniqueId"};
  Entry<int(void**, int, Id, int, Config*)> comm_init_rank_{library_, "ncclCommInitRankConfig"};
  Entry<int(void*)> comm_destroy_{library_, "ncclCommDestroy"};
  Entry<int(void**, std::size_t)> mem_alloc_{library_, "ncclMemAlloc"};
  Entry<int(void*)> mem_free_{library_, "ncclMemFree"};
  Entry<int(void*, void*, std::size_t, void**, int)> window_register_{library_,
                                                                      "ncclCommWindowRegister"};
  Entry<int(void*, void*)> window_deregister_{library_, "ncclCommWindowDeregister"};
  Entry<Reducing> all_reduce_{library_, "ncclAllReduce"};
  Entry<Reducing> reduce_scatter_{library_, "ncclReduceScatter"};
  Entry<Rooted> broadcast_{library_, "ncclBroadcast"};
  Entry<Moving> all_gather_{library_, "ncclAllGather"};
  Entry<Moving> all_to_all_{library_, "ncclAlltoAll"};
  Entry<int(const void*, std::size_t, int, int, void*, cudaStream_t)> send_{library_, "ncclSend"};
  Entry<int(void*, std::size_t, int, int, void*, cudaStream_t)> recv_{library_, "ncclRecv"};
  Entry<int()> group_start_{library_, "ncclGroupStart"};
  Entry<int()> group_end_{library_, "ncclGroupEnd"};
};

}  // namespace bench
