#pragma once

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>

namespace bench {

/// The few NCCL calls that the comparison needs. The library is loaded at run time, so the program
/// builds without it and can be measured against any version.
class Nccl {
 public:
  struct Id {
    std::array<char, 128> bytes;
  };
  using Comm = std::unique_ptr<void, std::function<void(void*)>>;

  // Never unmapped: NCCL's threads and exit handlers outlive its communicators.
  explicit Nccl(const std::string& path)
      : library_{::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE)} {
    if (!library_) throw std::runtime_error{std::string{"cannot load NCCL: "} + ::dlerror()};
    find(get_version_, "ncclGetVersion");
    find(get_error_string_, "ncclGetErrorString");
    find(get_last_error_, "ncclGetLastError");
    find(get_unique_id_, "ncclGetUniqueId");
    find(comm_init_rank_, "ncclCommInitRank");
    find(comm_destroy_, "ncclCommDestroy");
    find(all_reduce_, "ncclAllReduce");
  }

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

  [[nodiscard]] std::string version() const {
    int code = 0;
    check(get_version_(&code), "ncclGetVersion");
    return std::to_string(code / 10000) + "." + std::to_string(code / 100 % 100) + "." +
           std::to_string(code % 100);
  }

  [[nodiscard]] Id make_id() const {
    Id id{};
    check(get_unique_id_(&id), "ncclGetUniqueId");
    return id;
  }

  /// Binds the current device.
  [[nodiscard]] Comm join(const Id& id, int rank, int size) const {
    void* comm = nullptr;
    check(comm_init_rank_(&comm, size, id, rank), "ncclCommInitRank");
    return {comm, comm_destroy_};
  }

  void sum(const Comm& comm, std::span<const float> in, std::span<float> out,
           cudaStream_t stream) const {
    constexpr int float32_code = 7;
    constexpr int sum_code = 0;
    check(all_reduce_(in.data(), out.data(), in.size(), float32_code, sum_code, comm.get(), stream),
          "ncclAllReduce");
  }

 private:
  struct Close {
    void operator()(void* library) const noexcept { ::dlclose(library); }
  };

  template <class Function>
  void find(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(::dlsym(library_.get(), name));
    if (function == nullptr) throw std::runtime_error{std::string{"this NCCL has no "} + name};
  }

  void check(int result, const char* call) const {
    if (result == 0) return;
    throw std::runtime_error{std::string{call} + ": " + get_error_string_(result) + ": " +
                             get_last_error_(nullptr)};
  }

  std::unique_ptr<void, Close> library_;
  int (*get_version_)(int*) = nullptr;
  const char* (*get_error_string_)(int) = nullptr;
  const char* (*get_last_error_)(void*) = nullptr;
  int (*get_unique_id_)(Id*) = nullptr;
  int (*comm_init_rank_)(void**, int, Id, int) = nullptr;
  int (*comm_destroy_)(void*) = nullptr;
  int (*all_reduce_)(const void*, void*, std::size_t, int, int, void*, cudaStream_t) = nullptr;
};

}  // namespace bench
