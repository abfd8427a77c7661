#pragma once

#include <fcntl.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>

#include "../../peer.hpp"
#include "../util/codec.hpp"
#include "../util/host_name.hpp"
#include "../util/siphash.hpp"
#include "../util/text.hpp"
#include "descriptor.hpp"

namespace ccl::inline v1::detail {

/// Empty where /proc is not mounted.
inline std::string boot_id() {
  std::array<char, 64> id{};
  const Descriptor file{::open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC)};
  return file && ::read(file.get(), id.data(), id.size() - 1) > 0 ? id.data() : "";
}

inline std::uint64_t network_namespace() {
  struct stat status{};
  return ::stat("/proc/thread-self/ns/net", &status) == 0 ? status.st_ino : 0;
}

inline Peer identify_self(const std::optional<std::string>& host_override) {
  Peer self{.host_name = own_host_name(), .pid = ::getpid(), .pci_bus_id = {}};
  // Clones of a virtual machine share a boot ID, and containers may share a name.
  const std::string machine = text("{} {}", self.host_name, boot_id());
  self.host = siphash({}, bytes_of(host_override.value_or(machine)));
  // Unix listeners turn other users away.
  self.network = siphash({}, bytes_of(text("{} {} {}", machine, network_namespace(), ::geteuid())));
  // A pid repeats across PID namespaces, but the random bytes that exec hands a process do not.
  Key process_key{};
  if (const auto random = ::getauxval(AT_RANDOM)) {
    std::memcpy(process_key.data(), reinterpret_cast<const void*>(random), sizeof process_key);
  }
  self.process = siphash(process_key, bytes_of(text("{} {}", machine, self.pid)));
  return self;
}

/// One bit for each CPU on which the calling thread may run.
inline Bytes allowed_cpus() {
  Bytes mask(1024);
  if (::sched_getaffinity(0, mask.size(), reinterpret_cast<cpu_set_t*>(mask.data())) != 0) {
    return {};
  }
  while (!mask.empty() && mask.back() == std::byte{0}) mask.pop_back();
  return mask;
}

}  // namespace ccl::inline v1::detail
