#pragma once

#include <link.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include "../base/siphash.hpp"

namespace ccl::inline v1::detail {

/// The executable or shared library that this code is part of.
struct Module {
  /// Of its layout and build ID: the same in every process that runs the same file.
  std::uint64_t digest = 0;
  std::uintptr_t code = 0;
  std::size_t code_bytes = 0;

  [[gnu::visibility("hidden")]] static const Module& own() {
    static const Module found = find(reinterpret_cast<std::uintptr_t>(&own));
    return found;
  }

  /// The same in every process, or 0 for a function of another module.
  [[nodiscard]] std::uintptr_t offset_of(std::uintptr_t function) const {
    return function - code < code_bytes ? function - code : 0;
  }

 private:
  [[gnu::cold]] static Module find(std::uintptr_t function) {
    Module module{.code = function};
    const auto visit = [](dl_phdr_info* info, std::size_t /*size*/, void* result) {
      return static_cast<Module*>(result)->read(*info) ? 1 : 0;
    };
    ::dl_iterate_phdr(visit, &module);
    return module;
  }

  /// False unless it holds `code`.
  bool read(const dl_phdr_info& info) {
    const std::span segments{info.dlpi_phdr, info.dlpi_phnum};
    for (const auto& segment : segments) {
      const std::uintptr_t begin = info.dlpi_addr + segment.p_vaddr;
      if (segment.p_type == PT_LOAD && code - begin < segment.p_memsz)
        *this = {0, begin, segment.p_memsz};
    }
    if (code_bytes == 0) return false;
    digest = siphash({}, std::as_bytes(segments));
    for (const auto& segment : segments) {
      const auto* const bytes =
          reinterpret_cast<const std::byte*>(info.dlpi_addr + segment.p_vaddr);
      if (segment.p_type == PT_NOTE) digest = siphash({digest, 0}, {bytes, segment.p_memsz});
    }
    return true;
  }
};

}  // namespace ccl::inline v1::detail
