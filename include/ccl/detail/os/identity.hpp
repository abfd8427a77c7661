#pragma once

#include <sched.h>
#include <sys/auxv.h>

#include "../../peer.hpp"
#include "../util/codec.hpp"
#include "../util/siphash.hpp"
#include "file.hpp"

// These functions tell hosts, processes and threads apart, like NCCL's host hash and pid hash.

namespace ccl::inline v1::detail {

inline std::string own_host_name() {
  std::array<char, 256> name{};
  return ::gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "unknown";
}

/// Returns the host name up to its first dot.
inline std::string short_host_name() {
  const std::string full = own_host_name();
  return full.substr(0, full.find('.'));
}

/// Returns the random bytes that the kernel gave this process at exec. Unlike a pid, they do not
/// repeat across hosts or PID namespaces.
inline Key process_key() {
  Key key{};
  if (const unsigned long bytes = ::getauxval(AT_RANDOM)) {
    std::memcpy(key.data(), reinterpret_cast<const void*>(bytes), sizeof key);
  }
  return key;
}

/// Differs between processes, even forked ones, and is the same in every library of one process.
inline std::uint64_t process_hash(pid_t thread = 0) {
  const std::array ids{::getpid(), thread};
  return siphash(process_key(), std::as_bytes(std::span{ids}));
}

inline std::uint64_t thread_hash() { return process_hash(::gettid()); }

[[gnu::cold]] inline Peer identify_self(const std::optional<std::string>& host_override) {
  Peer self{.host_name = own_host_name(), .pid = ::getpid(), .pci_bus_id = {}};
  // Both are needed: clones of a virtual machine share a boot ID, and containers may share a name.
  const std::string machine =
      text("{} {}", self.host_name, read_or_empty("/proc/sys/kernel/random/boot_id", 63));
  self.host = siphash({}, bytes_of(host_override ? *host_override : machine));
  struct stat status{};
  const ino_t netns = ::stat("/proc/thread-self/ns/net", &status) == 0 ? status.st_ino : 0;
  // The user counts too, since unix listeners reject other users.
  self.network = siphash({}, bytes_of(text("{} {} {}", machine, netns, ::geteuid())));
  self.process = siphash(process_key(), bytes_of(text("{} {}", machine, self.pid)));
  return self;
}

/// Returns the calling thread's CPU affinity mask.
inline Bytes allowed_cpus() {
  Bytes mask(1024);
  if (::sched_getaffinity(0, mask.size(), reinterpret_cast<cpu_set_t*>(mask.data())) != 0)
    return {};
  while (!mask.empty() && mask.back() == std::byte{0}) mask.pop_back();
  return mask;
}

}  // namespace ccl::inline v1::detail
