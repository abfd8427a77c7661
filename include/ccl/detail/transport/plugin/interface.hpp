#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace ccl::inline v1::detail {

// These types mirror NCCL's interface to network plugins, versions 6 to 12. Every function returns
// 0 on success.

inline constexpr int oldest_plugin_version = 6;
inline constexpr int newest_plugin_version = 12;

/// The kinds of memory, as the bits of `ptrSupport`.
inline constexpr int plugin_host_memory = 1;
inline constexpr int plugin_device_memory = 2;
inline constexpr int plugin_dma_buf = 4;

/// The most requests that every version lets a comm have in flight.
inline constexpr int max_plugin_requests = 8;

using PluginHandle = std::array<std::byte, 128>;

/// The layout of the symbol `ncclNetPlugin_vN`. The parameters of the `AnyFunction` members differ
/// between versions. Before version 11, only the members up to `close_listen` may be read.
struct PluginTable {
  using AnyFunction = void (*)();

  const char* name;
  AnyFunction init;
  int (*devices)(int* count);
  int (*get_properties)(int device, void* properties);
  AnyFunction listen;
  AnyFunction connect;
  AnyFunction accept;
  AnyFunction reg_mr;
  int (*reg_mr_dma_buf)(void* comm, void* data, std::size_t bytes, int kind, std::uint64_t offset,
                        int descriptor, void** mhandle);
  int (*dereg_mr)(void* comm, void* mhandle);
  AnyFunction isend;
  AnyFunction irecv;
  int (*iflush)(void* comm, int count, void** data, int* sizes, void** mhandles, void** request);
  int (*test)(void* request, int* done, int* sizes);
  int (*close_send)(void* comm);
  int (*close_recv)(void* comm);
  int (*close_listen)(void* listen_comm);
  std::array<AnyFunction, 3> unused;
  int (*finalize)(void* context);
};

/// Mirrors `ncclNetProperties_vN_t`, and is large enough for any version.
struct PluginProperties {
  const char* name;
  const char* pci_path;
  std::uint64_t guid;
  /// The integer fields, of which `ptrSupport` is the first. Versions 8 and 9 each inserted a field
  /// after it.
  std::array<int, 58> fields;

  [[nodiscard]] int memory_kinds() const { return fields[0]; }
  [[nodiscard]] int megabits(int version) const { return fields[speed_index(version)]; }
  [[nodiscard]] int port(int version) const { return fields[speed_index(version) + 1]; }

  /// Checks `netDeviceType`. Such a plugin leaves its data for an NCCL kernel to unpack.
  [[nodiscard]] bool needs_device_code(int version) const {
    return version >= 7 && fields[speed_index(version) + 5] != 0;
  }

  static std::size_t speed_index(int version) { return version < 8 ? 1 : (version == 8 ? 2 : 3); }
};

/// Mirrors `ncclNetCommConfig_vN_t`.
struct PluginConfig {
  int traffic_class = -1;
};

}  // namespace ccl::inline v1::detail
