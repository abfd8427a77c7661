#pragma once

#include <memory>
#include <utility>

#include "detail/util/nodiscard.hpp"

namespace ccl::inline v1 {

/// Keeps a buffer registered with a communicator. Destroy it before the buffer is freed, and after
/// the last replay of any graph that was captured with it.
class CCL_NODISCARD_CLASS Registration {
 public:
  Registration() = default;
  Registration(Registration&&) noexcept = default;
  Registration& operator=(Registration&&) noexcept = default;
  ~Registration() = default;

  /// Not part of the interface. The flag's owner also holds the registration.
  explicit Registration(std::shared_ptr<const bool> done) : done_{std::move(done)} {}

  /// Returns false if this was default-constructed or moved from, if the call failed, or if the
  /// call still waits in a group.
  explicit operator bool() const noexcept { return done_ && *done_; }

 private:
  std::shared_ptr<const bool> done_;
};

}  // namespace ccl::inline v1
