#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace ccl::inline v1::detail {

// NCCL's interface to network plugins, versions 6 to 12. Every function returns 0 on success.

inline constexpr int oldest_plugin_version = 6;
inline constexpr int newest_plugin_version = 12;

using PluginHandle = std::array<std::byte, 128>;
using PluginLogger = void (*)(int level, unsigned long flags, const char* file, int line,
                              const char* format, ...);
using PluginProfiler = int (*)(void**, int, void*, std::int64_t, void*);

/// The symbol `ncclNetPlugin_vN`. Versions differ in the parameters of the members that have no
/// type here, and older ones end after `close_listen`.
struct PluginTable {
  using Varies = void (*)();

  const char* name;
  Varies init;
  int (*devices)(int* count);
  int (*properties)(int device, void* properties);
  Varies listen;
  Varies connect;
  Varies accept;
  Varies register_memory;
  Varies register_dma_buf;
  int (*deregister_memory)(void* end, void* region);
  Varies send;
  Varies receive;
  Varies flush;
  int (*test)(void* request, int* done, int* sizes);
  int (*close_send)(void* end);
  int (*close_receive)(void* end);
  int (*close_listen)(void* listener);
  std::array<Varies, 3> unused;
  /// From version 11.
  int (*finalize)(void* context);
};

/// `ncclNetProperties_vN_t`, with room for any version's.
struct PluginProperties {
  const char* name;
  const char* pci_path;
  std::uint64_t guid;
  /// Versions 8 and 9 each put one more after the first.
  std::array<int, 58> numbers;

  [[nodiscard]] bool takes_host_memory() const { return (numbers[0] & 1) != 0; }

  /// Such a plugin leaves its data for a kernel of NCCL's to unpack.
  [[nodiscard]] bool needs_device_code(int version) const {
    return version >= 7 && numbers[version == 7 ? 6 : (version == 8 ? 7 : 8)] != 0;
  }
};

/// `ncclNetCommConfig_vN_t`.
struct PluginConfig {
  int traffic_class = -1;
};

}  // namespace ccl::inline v1::detail
