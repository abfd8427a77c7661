#pragma once

#include <link.h>
#include <sys/auxv.h>

#include "../util/siphash.hpp"

namespace ccl::inline v1::detail {

/// An executable or a shared library that this process has loaded.
struct Module {
  /// A hash of the layout and build ID, which is the same in every process that runs this file.
  std::uint64_t digest = 0;
  /// The segment that contains the address by which the module was found.
  std::uintptr_t begin = 0;
  std::size_t bytes = 0;
  /// The path is empty for the executable.
  const char* path = "";

  [[gnu::cold]] static Module containing(std::uintptr_t address) {
    Module module{.begin = address};
    const auto visit = [](dl_phdr_info* info, std::size_t /*size*/, void* result) {
      return static_cast<Module*>(result)->read(*info) ? 1 : 0;
    };
    ::dl_iterate_phdr(visit, &module);
    return module;
  }

  static Module executable() { return containing(::getauxval(AT_ENTRY)); }

  /// Returns the module that contains this code.
  [[gnu::visibility("hidden")]] static const Module& own() {
    static const Module found = containing(reinterpret_cast<std::uintptr_t>(&own));
    return found;
  }

  [[nodiscard]] bool is_executable() const { return *path == '\0'; }

  /// Returns an offset that is the same in every process, or 0 for an address outside the segment.
  [[nodiscard]] std::uintptr_t offset_of(std::uintptr_t address) const {
    return address - begin < bytes ? address - begin : 0;
  }

 private:
  /// Returns false unless the module contains the address `begin`.
  bool read(const dl_phdr_info& info) {
    const std::span segments{info.dlpi_phdr, info.dlpi_phnum};
    for (const auto& segment : segments) {
      const std::uintptr_t start = info.dlpi_addr + segment.p_vaddr;
      if (segment.p_type == PT_LOAD && begin - start < segment.p_memsz)
        *this = {0, start, segment.p_memsz, info.dlpi_name};
    }
    if (bytes == 0) return false;
    digest = siphash({}, std::as_bytes(segments));
    for (const auto& segment : segments) {
      const auto* const note = reinterpret_cast<const std::byte*>(info.dlpi_addr + segment.p_vaddr);
      if (segment.p_type == PT_NOTE) digest = siphash({digest, 0}, {note, segment.p_memsz});
    }
    return true;
  }
};

}  // namespace ccl::inline v1::detail
