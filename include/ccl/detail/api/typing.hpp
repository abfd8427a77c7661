#pragma once

#include <limits>
#include <ranges>
#include <variant>

#include "../../on_device.hpp"
#include "arguments.hpp"

// The rules for the types of a call. Each broken rule is one static_assert, and the call is then
// compiled no further.
namespace ccl::inline v1 {

struct Async;

namespace detail {

/// The default last argument of a call, which makes it block.
struct Blocking {};

/// The op of a call that only moves data.
struct NoOp {};

template <class How>
concept OnStream = std::convertible_to<How, Stream>;

template <class How>
concept CallMode = std::same_as<How, Blocking> || std::same_as<How, Async> || OnStream<How>;

template <class R>
concept Range = std::ranges::range<R>;

template <class R>
concept CountRange = Range<R> && std::integral<std::ranges::range_value_t<R>>;

/// What a call on one value takes. A `std::array` is one only if it is a temporary.
template <class T>
concept SingleValue = !Range<T> && !std::is_pointer_v<T>;

/// The type of counts that are written in braces.
using BracedCounts = std::initializer_list<std::size_t>;

template <Range R>
using ElementOf = std::ranges::range_value_t<R>;

template <class R>
concept Contiguous = std::ranges::contiguous_range<R> && std::ranges::sized_range<R>;

template <class R>
concept Writable = !std::is_const_v<std::remove_reference_t<std::ranges::range_reference_t<R>>>;

template <class T>
consteval bool holds_addresses();

template <template <class...> class Template, class... Types>
consteval bool any_holds_addresses(const Template<Types...>* /*type*/) {
  return (holds_addresses<std::remove_cv_t<Types>>() || ...);
}

/// Returns whether `T` is a pointer, a view of other memory, an iterator, or a standard wrapper of
/// one. The members of a struct cannot be inspected.
template <class T>
consteval bool holds_addresses() {
  if constexpr (std::is_pointer_v<T> || std::is_member_function_pointer_v<T> ||
                is_instance<T, std::reference_wrapper> || is_instance<T, std::initializer_list>) {
    return true;
  } else if constexpr (std::input_iterator<T>) {
    return std::is_reference_v<std::iter_reference_t<T>>;
  } else if constexpr (std::ranges::borrowed_range<T>) {
    return holds_addresses<std::ranges::iterator_t<T>>();
  } else if constexpr (Range<T>) {
    return holds_addresses<std::conditional_t<std::same_as<ElementOf<T>, T>, int, ElementOf<T>>>();
  } else if constexpr (is_pair<T> || is_instance<T, std::optional> ||
                       is_instance<T, std::variant>) {
    return any_holds_addresses(static_cast<const T*>(nullptr));
  } else {
    return false;
  }
}

template <class R>
consteval bool check_buffer() {
  constexpr bool contiguous = Contiguous<R>;
  constexpr bool lasts = std::ranges::borrowed_range<R>;
  constexpr bool plain = is_plain<ElementOf<R>>;
  static_assert(contiguous, "ccl: a buffer must be contiguous, like std::vector or std::span");
  static_assert(!contiguous || lasts,
                "ccl: a buffer must outlive the call, so it cannot be a temporary container");
  static_assert(!contiguous || !lasts || plain, "ccl: the elements must be trivially copyable");
  return contiguous && lasts && plain;
}

/// Whether a call reduces narrow floats to `float`.
template <Collective Kind, class Input, class Output, class Op>
concept Widens = !is_scan(Kind) && !std::same_as<Op, NoOp> && RealElement<Input> &&
                 sizeof(Input) < sizeof(float) && std::same_as<Output, float>;

template <Collective Kind, class In, class Out, class Op>
consteval bool check_types() {
  using T = ElementOf<Out>;
  // The buffers are checked one at a time, so that a mistake in both is reported once.
  if constexpr (!check_buffer<In>()) {  // NOLINT(bugprone-branch-clone)
    return false;
  } else if constexpr (!check_buffer<Out>()) {
    return false;
  } else {
    constexpr bool same = std::same_as<ElementOf<In>, T> || Widens<Kind, ElementOf<In>, T, Op>;
    constexpr bool fits = std::same_as<Op, NoOp> || reducible<T, Op>;
    constexpr bool small = std::same_as<Op, NoOp> || sizeof(T) <= largest_reducible_element;
    static_assert(Writable<Out>, "ccl: the output buffer must not be const");
    static_assert(same, "ccl: the input and the output must have the same element type");
    static_assert(!same || fits, "ccl: this op does not fit the element type (see ccl::reducible)");
    static_assert(small, "ccl: an element that is reduced can have at most 64 KiB");
    return Writable<Out> && same && fits && small;
  }
}

/// Checks the op and the way in which the call runs against each other and against the stack.
template <bool HasDevice, Collective Kind, class T, class Op, class How>
consteval bool check_mode() {
  constexpr bool averages = is_scan(Kind) && op_code<Op> == OpCode::avg;
  constexpr bool scans = !averages && OnStream<How> && is_scan(Kind);
  constexpr bool compound =
      OnStream<How> && !is_scan(Kind) && !std::same_as<Op, NoOp> &&
      (!std::is_trivially_copyable_v<T> || (is_std_array<T> && op_code<Op> != OpCode::functor));
  constexpr bool refused = averages || scans || compound;
  static_assert(!averages, "ccl: a scan cannot take avg; scan with sum, and divide the result");
  static_assert(!scans, "ccl: a scan works only on host memory, so it cannot take a stream");
  static_assert(!compound, "ccl: arrays and pairs are reduced only on host memory, with no stream");
  // A 0 in the place of a tag is taken for the default stream.
  constexpr bool may_be_tag = Kind == Collective::transfer && !HasDevice && OnStream<How>;
  static_assert(!may_be_tag,
                "ccl: a tag is written as ccl::Tag(n), and a stream needs a stack with CudaP2p");
  static_assert(refused || may_be_tag || HasDevice || !OnStream<How>,
                "ccl: a call with a stream needs a stack with CudaP2p, such as ccl::CudaStack");
  return !refused && (HasDevice || !OnStream<How>);
}

template <class How>
consteval bool check_tagged() {
  static_assert(!OnStream<How>, "ccl: a call with a stream cannot have a tag");
  return !OnStream<How>;
}

template <class Value>
consteval bool check_value() {
  constexpr bool single = !Range<Value> || is_std_array<Value>;
  static_assert(single, "ccl: all_gather of a buffer needs an output buffer too");
  return single;
}

template <CountRange R>
CountList counts_of(R& range) {
  const auto append = [](void* erased, std::vector<std::int64_t>& counts) {
    for (const auto count : *static_cast<R*>(erased))
      counts.push_back(static_cast<std::int64_t>(count));
  };
  return {const_cast<void*>(static_cast<const void*>(std::addressof(range))), append};
}

/// How a call with counts on the device runs.
struct StreamWithCounts {
  template <class InCount, class OutCount>
  StreamWithCounts(Stream own, OnDevice<InCount> in, std::uint64_t in_size, OnDevice<OutCount> out,
                   std::uint64_t out_size)
      : stream{own},
        counts{array_of(in), array_of(out), in_size,
               // No more can be received than a count can say.
               min<std::uint64_t>(out_size, std::numeric_limits<OutCount>::max())} {
    static_assert(!std::is_const_v<OutCount>, "ccl: the call writes the output's counts");
  }

  operator Stream() const { return stream; }

  template <class Count>
  static CountArray array_of(OnDevice<Count> given) {
    return {reinterpret_cast<std::uintptr_t>(given.counts.data()), given.counts.size(),
            sizeof(Count), std::is_signed_v<Count>};
  }

  Stream stream;
  DeviceCounts counts;
};

template <Contiguous R>
Buffer buffer_of(R& range) {
  return {std::ranges::data(range), static_cast<std::uint64_t>(std::ranges::size(range))};
}

}  // namespace detail
}  // namespace ccl::inline v1
