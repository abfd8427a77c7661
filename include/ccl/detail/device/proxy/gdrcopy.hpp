#pragma once

#include <memory>

#include "../../os/library.hpp"
#include "../../util/function.hpp"
#include "lines.hpp"

namespace ccl::inline v1::detail {

/// The part of NVIDIA's GDRCopy, version 2, that maps device memory for the CPU. The functions that
/// return a number give 0 or an errno value.
struct GdrcopyApi {
  struct Pin {
    unsigned long handle;
  };

  void* (*open)() = nullptr;
  int (*close)(void*) = nullptr;
  int (*pin)(void*, unsigned long, std::size_t, std::uint64_t, std::uint32_t, Pin*) = nullptr;
  int (*unpin)(void*, Pin) = nullptr;
  int (*map)(void*, Pin, void**, std::size_t) = nullptr;
  int (*unmap)(void*, Pin, void*, std::size_t) = nullptr;

  [[gnu::cold]] static Result<GdrcopyApi> load() {
    const Result<Library> library = Library::open("libgdrapi.so.2");
    if (!library) return Error{Errc::system, "libgdrapi.so.2 is not installed"};
    GdrcopyApi api;
    if (library->find(api.open, "gdr_open") && library->find(api.close, "gdr_close") &&
        library->find(api.pin, "gdr_pin_buffer") && library->find(api.unpin, "gdr_unpin_buffer") &&
        library->find(api.map, "gdr_map") && library->find(api.unmap, "gdr_unmap")) {
      return api;
    }
    return Error{Errc::system, "libgdrapi.so.2 lacks a function"};
  }
};

/// Device memory in the CPU's address space.
class GdrcopyMapping {
 public:
  /// Copies from the device through CUDA, to test the mapping. Without it there is no test.
  using ReadBack = Function<MaybeError(void* to, const void* from, std::size_t bytes)>;

  /// `memory` must be whole pages of the GPU. A test of the mapping leaves its first 8 bytes zero.
  [[gnu::cold]] static Result<std::unique_ptr<GdrcopyMapping>> create(const GdrcopyApi& api,
                                                                      std::byte* memory,
                                                                      std::size_t bytes,
                                                                      const ReadBack& read_back) {
    auto own = std::make_unique<GdrcopyMapping>(api, bytes);
    own->session_ = api.open();
    if (own->session_ == nullptr) return Error{Errc::system, "the driver gdrdrv is not loaded"};
    int cause =
        api.pin(own->session_, reinterpret_cast<std::uintptr_t>(memory), bytes, 0, 0, &own->pin_);
    own->pinned_ = cause == 0;
    void* mapped = nullptr;
    if (cause == 0) cause = api.map(own->session_, own->pin_, &mapped, bytes);
    if (cause != 0) return system_error(cause, "it cannot map device memory");
    own->data_ = static_cast<std::byte*>(mapped);
    if (!read_back) return own;
    for (const std::uint64_t algorithm : {std::uint64_t{0x0123456789abcdef}, std::uint64_t{0}}) {
      auto* const word = static_cast<volatile std::uint64_t*>(mapped);
      *word = algorithm;
      drain_write_buffers();
      // A read cannot pass the write on the bus.
      const std::uint64_t echoed = *word;
      std::uint64_t found = ~algorithm;
      if (MaybeError error = read_back(&found, memory, sizeof found)) return *error;
      if (found != algorithm || echoed != algorithm)
        return Error{Errc::system, "what the CPU writes through it does not arrive"};
    }
    return own;
  }

  GdrcopyMapping(const GdrcopyApi& api, std::size_t bytes) : api_{api}, bytes_{bytes} {}
  GdrcopyMapping(const GdrcopyMapping&) = delete;
  GdrcopyMapping& operator=(const GdrcopyMapping&) = delete;
  ~GdrcopyMapping() {
    if (data_ != nullptr) api_.unmap(session_, pin_, data_, bytes_);
    if (pinned_) api_.unpin(session_, pin_);
    if (session_ != nullptr) api_.close(session_);
  }

  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  GdrcopyApi api_;
  std::size_t bytes_;
  void* session_ = nullptr;
  GdrcopyApi::Pin pin_{};
  bool pinned_ = false;
  std::byte* data_ = nullptr;
};

}  // namespace ccl::inline v1::detail
