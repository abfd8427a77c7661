#pragma once

#include <memory>
#include <utility>

#include "detail/os/fork_guard.hpp"
#include "detail/util/nodiscard.hpp"

namespace ccl::inline v1 {

namespace detail {
struct RegistrationAccess;

/// A group fills it in after the handle has been returned.
struct RegistrationState {
  /// Null where no transport gains by knowing of the buffer.
  std::shared_ptr<void> hold;
  bool done = false;
  ForkGuard guard;

  RegistrationState() = default;
  RegistrationState(const RegistrationState&) = delete;
  RegistrationState& operator=(const RegistrationState&) = delete;
  /// In a forked child, the hold is the parent's to end.
  ~RegistrationState() {
    if (!guard.original()) [[maybe_unused]]
      const auto* const abandoned = new (std::nothrow) std::shared_ptr{std::move(hold)};
  }
};
}  // namespace detail

/// Keeps a buffer registered with a communicator. Destroy it before the buffer is freed, and after
/// the last replay of any graph that was captured with it.
class CCL_NODISCARD_CLASS Registration {
 public:
  Registration() = default;

  Registration(Registration&&) noexcept = default;
  Registration& operator=(Registration&&) noexcept = default;
  ~Registration() = default;

  /// False if default-made or moved from, if the call failed, and until its group is done.
  explicit operator bool() const noexcept { return state_ && state_->done; }

 private:
  friend detail::RegistrationAccess;

  std::shared_ptr<detail::RegistrationState> state_;
};

struct detail::RegistrationAccess {
  static Registration make(std::shared_ptr<RegistrationState> state) {
    Registration made;
    made.state_ = std::move(state);
    return made;
  }
};

}  // namespace ccl::inline v1
