#pragma once

#include <memory>
#include <utility>

#include "detail/device/window_handle.hpp"
#include "detail/util/nodiscard.hpp"
#include "detail/util/raise.hpp"

namespace ccl::inline v1 {

/// <ccl/cuda.cuh> defines it for nvcc.
template <class T>
class DeviceView;

/// Keeps one device buffer of every rank within reach of this rank's own kernels. Destroy it after
/// the last kernel that uses its view has ended, and before the buffer is freed.
template <class T>
class CCL_NODISCARD_CLASS Window {
 public:
  Window() = default;
  Window(Window&&) noexcept = default;
  Window& operator=(Window&&) noexcept = default;
  ~Window() = default;

  /// Not part of the interface. The handle's owner also holds the mappings.
  explicit Window(std::shared_ptr<const detail::WindowHandle> handle)
      : handle_{std::move(handle)} {}

  /// Returns false if this was default-constructed or moved from, if the call failed, or if the
  /// call still waits in a group.
  explicit operator bool() const noexcept { return handle_ && handle_->size != 0; }

  /// Returns what a kernel takes by value. It is valid while the window lives, also in graphs.
  /// Throws `invalid_argument` if the window is empty.
  [[nodiscard]] DeviceView<T> view() const {
    if (*this) return DeviceView<T>{*handle_};
    detail::raise({Errc::invalid_argument,
                   "the window is empty: default-made, moved from, or registered in a group that "
                   "has not ended"});
    return DeviceView<T>{detail::WindowHandle{}};
  }

 private:
  std::shared_ptr<const detail::WindowHandle> handle_;
};

}  // namespace ccl::inline v1
