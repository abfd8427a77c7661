#pragma once

#include <atomic>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

namespace ccl::inline v1 {

/// `invalid_argument` leaves a communicator usable. Every other code fails it on all ranks.
enum class Errc { invalid_argument = 1, mismatch, peer_lost, timeout, aborted, system };

/// Returns the enumerator's name.
constexpr std::string_view to_string(Errc code) noexcept {
  switch (code) {
    case Errc::invalid_argument:
      return "invalid_argument";
    case Errc::mismatch:
      return "mismatch";
    case Errc::peer_lost:
      return "peer_lost";
    case Errc::timeout:
      return "timeout";
    case Errc::aborted:
      return "aborted";
    case Errc::system:
      return "system";
  }
  return "unknown";
}

/// What every failed call throws. `what()` names the cause, the call and the rank at fault.
class Error : public std::runtime_error {
 public:
  /// Your own bootstraps and transports return errors. `culprit` is the rank at fault, if known.
  Error(Errc code, const std::string& message, std::optional<int> culprit = std::nullopt)
      : Error{code, message, culprit, culprit} {}
  Error(Errc code, const std::string& message, std::optional<int> culprit,
        std::optional<int> culprit_in_job)
      : std::runtime_error{message},
        code_{code},
        culprit_{culprit},
        culprit_in_job_{culprit_in_job} {}

  [[nodiscard]] Errc code() const noexcept { return code_; }

  /// The rank at fault, where one is known and is in the communicator that gave the error.
  [[nodiscard]] std::optional<int> culprit() const noexcept { return culprit_; }

  /// The culprit's rank in the original communicator, before any split or shrink.
  [[nodiscard]] std::optional<int> culprit_in_job() const noexcept { return culprit_in_job_; }

 private:
  Errc code_;
  std::optional<int> culprit_;
  std::optional<int> culprit_in_job_;
};

/// If a handler returns, the failed call returns too, and its outputs are unspecified.
using ErrorHandler = void (*)(const Error&);

namespace detail {
// It is sequentially consistent, since it is rarely used and a handler may rely on what its
// installer wrote.
inline std::atomic<ErrorHandler> error_handler{nullptr};
}  // namespace detail

/// Sets what receives errors in a program built without exceptions, and returns the handler it
/// replaces. With none, the error is printed and the program aborts.
inline ErrorHandler set_error_handler(ErrorHandler handler) noexcept {
  return detail::error_handler.exchange(handler);
}

}  // namespace ccl::inline v1
