#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "../../result.hpp"
#include "../util/text.hpp"
#include "descriptor.hpp"

namespace ccl::inline v1::detail {

/// Owns an `mmap` region. New pages are zeroed, and take up memory only once they are touched.
class Mapping {
 public:
  static Result<Mapping> anonymous(std::size_t bytes) {
    return map(-1, bytes, MAP_PRIVATE | MAP_ANONYMOUS);
  }

  static Result<Mapping> shared(const Descriptor& file, std::size_t bytes) {
    struct stat status{};
    if (::fstat(file.get(), &status) != 0) return system_error(errno, "cannot size shared memory");
    if (static_cast<std::size_t>(status.st_size) < bytes) {
      return Error{Errc::system, text("shared memory has {} bytes, not {}", status.st_size, bytes)};
    }
    return map(file.get(), bytes, MAP_SHARED);
  }

  /// Maps a file that has just been created, or passes on the failure to create it.
  static Result<Mapping> shared(const Result<Descriptor>& file, std::size_t bytes) {
    return file ? shared(*file, bytes) : file.error();
  }

  [[nodiscard]] std::byte* data() const noexcept { return pages_.get(); }

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* pages) const noexcept { ::munmap(pages, bytes); }
  };

  static Result<Mapping> map(int file, std::size_t bytes, int flags) {
    void* pages = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file, 0);
    if (pages == MAP_FAILED) return system_error(errno, "cannot map {} bytes", bytes);
    // A forked child would keep shared pages alive, and make the parent copy private ones.
    (void)::madvise(pages, bytes, MADV_DONTFORK);
    Mapping mapping;
    mapping.pages_ = {static_cast<std::byte*>(pages), Unmap{bytes}};
    return mapping;
  }

  std::unique_ptr<std::byte, Unmap> pages_{nullptr, Unmap{0}};
};

/// Makes the pages of part of a mapping present, which is several times cheaper than a page fault
/// for each. Linux before 5.14 refuses, and the faults then remain.
[[gnu::cold]] inline void prefault(const std::byte* start, std::size_t bytes) {
  constexpr int populate_write = 23;  // MADV_POPULATE_WRITE, which older C libraries lack.
  const std::size_t into_page =
      reinterpret_cast<std::uintptr_t>(start) % static_cast<std::size_t>(::getpagesize());
  (void)::madvise(const_cast<std::byte*>(start - into_page), into_page + bytes, populate_write);
}

/// Asks that the pages of a mapping come from one NUMA node. Containers often refuse, and the pages
/// then come from the node of the thread that first touches them.
[[gnu::cold]] inline void prefer_numa_node(std::byte* start, std::size_t bytes, int node) {
  constexpr int preferred = 1;  // MPOL_PREFERRED, whose header belongs to libnuma.
  std::array<unsigned long, 16> mask{};
  const auto bit = static_cast<std::size_t>(node);
  if (bit >= 64 * mask.size()) return;
  mask[bit / 64] = 1UL << bit % 64;
  (void)::syscall(SYS_mbind, start, bytes, preferred, mask.data(), 64 * mask.size() + 1, 0);
}

/// Creates shared memory. It has no name, so it cannot outlive its users. It is sealed, so no
/// process can shrink it, which would raise SIGBUS in the others.
inline Result<Descriptor> create_shared_memory(std::size_t bytes) {
  // A memfd counts as a file, and growing a file past the limit raises SIGXFSZ.
  if (bytes > resource_limit(RLIMIT_FSIZE)) {
    return system_error(EFBIG, "cannot create {} bytes of shared memory", bytes);
  }
  Descriptor file{::memfd_create("ccl", MFD_CLOEXEC | MFD_ALLOW_SEALING)};
  if (!file || ::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 ||
      ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    return system_error(errno, "cannot create {} bytes of shared memory", bytes);
  }
  return file;
}

}  // namespace ccl::inline v1::detail
