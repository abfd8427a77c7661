#pragma once

#include <dlfcn.h>

#include "../../result.hpp"
#include "../util/text.hpp"

namespace ccl::inline v1::detail {

/// A shared library that was loaded at run time. It stays loaded until the process ends, since
/// vendors' libraries leave threads and exit handlers behind.
class Library {
 public:
  [[gnu::cold]] static Result<Library> open(const std::string& name) {
    Library library;
    library.handle_ = ::dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (library.handle_ != nullptr) return library;
    const char* const cause = ::dlerror();
    return Error{Errc::system, cause != nullptr ? cause : name};
  }

  /// Sets `target` to a symbol of the library. Returns false and sets null if there is none.
  template <class T>
  bool find(T*& target, const char* name) const {
    target = reinterpret_cast<T*>(::dlsym(handle_, name));
    return target != nullptr;
  }

 private:
  void* handle_ = nullptr;
};

}  // namespace ccl::inline v1::detail
