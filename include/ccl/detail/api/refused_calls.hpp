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
        "ccl: this call needs a buffer, like std::span(pointer, count) or std::span(&value, 1)");
  }
};

/// Takes the bare number that MPI would get as a tag, and says so.
struct NotATag {
  template <class T>
    requires std::is_constructible_v<Tag, T> && (!std::same_as<T, Tag>)
  NotATag(T /*number*/) {
    static_assert(std::same_as<T, Tag>, "ccl: a tag is written as ccl::Tag(n)");
  }
};

/// Takes the op of an exclusive scan that lacks its `init`, as MPI's does, and says so.
struct OpWithoutInit {
  template <class Op>
  OpWithoutInit(const Op& /*op*/) {
    static_assert(sizeof(Op) == 0, "ccl: exclusive_scan needs an initial value before the op");
  }
};

/// Takes any argument, but loses to every other form that takes it.
struct AnyArgument {
  template <class T>
  AnyArgument(const T& /*argument*/) {}
};

/// The forms of a communicator's operations that are chosen if an argument is of the wrong kind and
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
  static Request exclusive_scan(NotABuffer /*first*/, AnyArgument /*second*/, auto&& /*third*/,
                                auto&&... /*rest*/) {
    return {};
  }
  static Request exclusive_scan(AnyArgument /*in*/, OpWithoutInit /*op*/) { return {}; }
  static Request exclusive_scan(AnyArgument /*in*/, AnyArgument /*out*/, OpWithoutInit /*op*/) {
    return {};
  }
  static Request gather(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request gather_v(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static MessageInfo probe(AnyArgument /*peer*/, NotATag /*tag*/) { return {}; }
  static Request recv(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request recv(AnyArgument /*out*/, AnyArgument /*peer*/, NotATag /*tag*/,
                      auto&&... /*rest*/) {
    return {};
  }
  static Request reduce(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request reduce_scatter(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request reduce_scatter_v(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request scan(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request scatter(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request scatter_v(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request send(NotABuffer /*first*/, auto&&... /*rest*/) { return {}; }
  static Request send(AnyArgument /*in*/, AnyArgument /*peer*/, NotATag /*tag*/,
                      auto&&... /*rest*/) {
    return {};
  }
};

}  // namespace ccl::inline v1::detail
