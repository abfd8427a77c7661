#pragma once

// CCL_NO_ENV leaves NVTX out, since NVTX loads a library that the environment names.
#if __has_include(<nvtx3/nvToolsExt.h>) && !defined(CCL_NO_NVTX) && !defined(CCL_NO_ENV)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wconversion"
#pragma GCC diagnostic ignored "-Wshadow"
#include <nvtx3/nvToolsExt.h>
#pragma GCC diagnostic pop
#endif

namespace ccl::inline v1::detail {

/// An NVTX range that lasts as long as this object. Only some of a program's files may see NVTX's
/// headers, so the calls go through pointers, which any such file sets before `main`.
class ProfilerRange {
 public:
  static inline int (*push)(const char*) = nullptr;
  static inline int (*pop)() = nullptr;

  explicit ProfilerRange(const char* name) : pop_{pop} {
    if (pop_ != nullptr) push(name);
  }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange() {
    if (pop_ != nullptr) pop_();
  }

 private:
  int (*pop_)();
};

#if __has_include(<nvtx3/nvToolsExt.h>) && !defined(CCL_NO_NVTX) && !defined(CCL_NO_ENV)
inline const bool has_nvtx = [] {
  if (ProfilerRange::pop != nullptr) return true;
  ProfilerRange::push = [](const char* name) {
    // NVTX would initialise itself at its first call, but that races if several threads call it.
    [[maybe_unused]] static const bool started = (nvtxInitialize(nullptr), true);
    return nvtxRangePushA(name);
  };
  ProfilerRange::pop = [] { return nvtxRangePop(); };
  return true;
}();
#endif

}  // namespace ccl::inline v1::detail
