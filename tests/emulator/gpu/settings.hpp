#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

namespace ccl::emulator {

/// The emulator's environment variables. README.md describes them.
struct Settings {
  std::uint64_t seed = read("TEST_SEED", 0);
  int gpus = static_cast<int>(read("EMULATOR_GPUS", visible_gpus()));
  int multiprocessors = static_cast<int>(read("EMULATOR_SMS", 132));
  std::uint64_t hang_ms = read("EMULATOR_HANG_MS", 5000);
  std::uint64_t host = read("EMULATOR_HOST", 0);
  /// The GPUs are MIG instances of one, which have no access to each other.
  bool mig = read("EMULATOR_MIG", 0) != 0;
  bool peer_access = !mig && !lacks("p2p");
  bool virtual_memory = !lacks("vmm");
  bool virtual_host_memory = !lacks("host-vmm");
  bool ipc = !lacks("ipc");

  static const Settings& get() {
    static const Settings settings;
    return settings;
  }

 private:
  static std::uint64_t visible_gpus() {
    const char* const list = std::getenv("CUDA_VISIBLE_DEVICES");
    if (list == nullptr || *list == '\0') return 4;
    return 1 + static_cast<std::uint64_t>(std::ranges::count(std::string_view{list}, ','));
  }

  static bool lacks(std::string_view feature) {
    const char* const list = std::getenv("EMULATOR_LACKS");
    return list != nullptr &&
           fmt::format(",{},", list).find(fmt::format(",{},", feature)) != std::string::npos;
  }

  static std::uint64_t read(const char* name, std::uint64_t otherwise) {
    const char* const value = std::getenv(name);
    return value != nullptr ? std::stoull(value) : otherwise;
  }
};

/// No real GPU is in this PCI domain, so ccl does not take the machine's topology for ours.
inline std::string bus_id_of(int device) {
  return fmt::format("{:04X}:01:00.0", 0xe000 + (Settings::get().mig ? 0 : device));
}

/// Ends the test program. Catch2 then names the case that was running.
[[noreturn]] inline void fail(const std::string& message) {
  fmt::print(stderr, "emulator, with TEST_SEED={}: {}\n", Settings::get().seed, message);
  std::abort();
}

}  // namespace ccl::emulator
