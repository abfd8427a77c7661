#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "nccl.h"

namespace compat {

/// An error that has its NCCL code.
class Failure : public std::runtime_error {
 public:
  Failure(ncclResult_t code, const std::string& message)
      : std::runtime_error{message}, code_{code} {}

  [[nodiscard]] ncclResult_t code() const { return code_; }

 private:
  ncclResult_t code_;
};

template <class... Values>
void require(bool holds, fmt::format_string<Values...> complaint, Values&&... values) {
  if (!holds)
    throw Failure{ncclInvalidArgument, fmt::format(complaint, std::forward<Values>(values)...)};
}

template <class T>
T& required(T* pointer, const char* name) {
  require(pointer != nullptr, "{} is null", name);
  return *pointer;
}

inline void check_cuda(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  (void)cudaGetLastError();
  throw Failure{ncclUnhandledCudaError,
                fmt::format("cannot {}: {}", what, cudaGetErrorString(status))};
}

/// Prints the exception in flight, makes it the last error, and returns its code.
ncclResult_t record_exception(const char* function) noexcept;

/// Keeps exceptions on this side of the C interface. `body` may return a result.
template <class Body>
ncclResult_t guarded(const char* function, const Body& body) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return ncclSuccess;
    } else {
      return body();
    }
  } catch (...) {
    return record_exception(function);
  }
}

}  // namespace compat
