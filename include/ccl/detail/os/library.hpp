#pragma once

#include <dlfcn.h>

#include <memory>
#include <string>

#include "../../result.hpp"
#include "../util/text.hpp"

namespace ccl::inline v1::detail {

/// A shared library that was loaded at run time.
class Library {
 public:
  /// The code is never unmapped, since vendors' libraries leave threads and exit handlers behind.
  [[gnu::cold]] static Result<Library> open(const std::string& name) {
    Library library;
    library.handle_.reset(::dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE));
    if (library.handle_) return library;
    const char* const cause = ::dlerror();
    return Error{Errc::system, cause != nullptr ? cause : name};
  }

  /// Sets `target` to a symbol of the library. Returns false and sets null if there is no such
  /// symbol.
  template <class T>
  bool find(T*& target, const char* name) const {
    target = reinterpret_cast<T*>(::dlsym(handle_.get(), name));
    return target != nullptr;
  }

 private:
  std::unique_ptr<void, int (*)(void*)> handle_{nullptr, &::dlclose};
};

}  // namespace ccl::inline v1::detail
