#pragma once

#include "../../os/mapping.hpp"
#include "port.hpp"

namespace ccl::inline v1::detail {

/// Holds a share of `ulimit -l` for links that connect later, in the middle of a call. The kernel
/// charges each registration in full, so one buffer that is registered many times holds the share.
/// That also takes in other communicators, other libraries, and a process that the limit spares.
class LockedMemoryReserve {
 public:
  /// Says why some links may still not fit, or is empty.
  std::string warning;

  /// Reserves `count` registrations of `bytes` each.
  [[gnu::cold]] MaybeError fill(std::shared_ptr<const VerbsPort> port, std::size_t bytes,
                                std::size_t count) {
    const rlim_t limit = resource_limit(RLIMIT_MEMLOCK);
    if (limit == RLIM_INFINITY) return {};
    const std::string problem = text(
        "`ulimit -l` is {} KiB, and this communicator's RDMA links may lock {} KiB more than "
        "the process has locked; set it to unlimited",
        limit >> 10U, (count * bytes) >> 10U);
    Result<Mapping> buffer = Mapping::anonymous(bytes);
    if (!buffer) return buffer.error();
    port_ = std::move(port);
    buffer_ = std::move(*buffer);
    while (regions_.size() < min(count, max_regions)) {
      Result<MemoryRegion> region =
          port_->register_memory({.bytes = {buffer_.data(), bytes}, .is_landing = true});
      if (region) regions_.push_back(std::move(*region));
      // Only a process with CAP_IPC_LOCK gets past the limit.
      if (region && regions_.size() * bytes <= limit) continue;
      keep(0);
      return region ? MaybeError{} : Error{Errc::system, problem};
    }
    if (count * bytes > limit) warning = problem;
    return {};
  }

  /// Makes room for that many registrations.
  void release(std::size_t count) { keep(regions_.size() - min(count, regions_.size())); }

  /// Frees all but that many registrations.
  void keep(std::size_t count) {
    while (regions_.size() > count) regions_.pop_back();
    if (regions_.empty()) buffer_ = {};
  }

 private:
  /// Each registration takes time, and a large job seldom connects every pair.
  static constexpr std::size_t max_regions = 256;

  std::shared_ptr<const VerbsPort> port_;
  Mapping buffer_;
  std::vector<MemoryRegion> regions_;
};

}  // namespace ccl::inline v1::detail
