#pragma once

#include "any_communicator.hpp"
#include "typing.hpp"

namespace ccl::inline v1::detail {

/// Takes what is not a range, such as the pointer that MPI and NCCL would get, and says so.
struct NotABuffer {
  template <class T>
    requires(!Range<T>)
  NotABuffer(
      T&& /*argument*/) {  // NOLINT(bugprone-forwarding-*, cppcoreguidelines-missing-std-forward)
    static_assert(
        Range<T>,
        "ccl: this call needs a buffer, like std::span{pointer, count} or std::span{&value, 1}");
  }
};

/// Takes any argument, but loses to every other form that takes it.
struct AnyArgument {
  template <class T>
  AnyArgument(const T& /*argument*/) {}
};

/// The forms of a communicator's operations that are chosen if the first argument is no buffer and
/// no other form fits. They give one error in place of the compiler's list of candidates.
struct RefusedCalls {
  static Request all_gather(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request all_gather_v(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request all_reduce(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request all_to_all(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request all_to_all_v(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request broadcast(NotABuffer /*first*/, AnyArgument /*second*/, auto&&... /*rest*/) {
    return {};
  }
  static Request exclusive_scan(NotABuffer /*first*/, AnyArgument /*second*/, auto&&... /*rest*/) {
    return {};
  }
  static Request gather(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request gather_v(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request recv(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request reduce(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request reduce_scatter(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request reduce_scatter_v(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request scan(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request scatter(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request scatter_v(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request send(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
};

}  // namespace ccl::inline v1::detail
