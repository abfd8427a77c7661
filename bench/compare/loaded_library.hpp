#pragma once

#include <dlfcn.h>

#include <memory>
#include <stdexcept>
#include <string>

namespace bench {

/// A library that is loaded at run time, so that the program builds and starts without it.
class LoadedLibrary {
 public:
  /// A missing function is an error only when it is called, so an old version loses only some rows.
  template <class Signature>
  struct Entry {
    Entry(const LoadedLibrary& library, const char* symbol)
        : name{symbol},
          function{reinterpret_cast<Signature*>(::dlsym(library.handle_.get(), symbol))} {}

    template <class... Values>
    auto operator()(const Values&... values) const {
      if (function == nullptr) throw std::runtime_error{std::string{"this version has no "} + name};
      return function(values...);
    }

    const char* name;
    Signature* function;
  };

  /// It is never unloaded, since its threads and exit handlers may outlive this object.
  LoadedLibrary(const std::string& name, const std::string& path)
      : handle_{::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE)} {
    if (!handle_) throw std::runtime_error{"cannot load " + name + ": " + ::dlerror()};
  }

 private:
  struct Close {
    void operator()(void* library) const noexcept { ::dlclose(library); }
  };

  std::unique_ptr<void, Close> handle_;
};

}  // namespace bench
