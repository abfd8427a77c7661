#pragma once

#include <array>
#include <concepts>
#include <optional>
#include <source_location>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "bootstrap/socket.hpp"
#include "detail/api/default_stream.hpp"
#include "detail/api/norm_call.hpp"
#include "detail/api/refused_calls.hpp"
#include "detail/api/typed_call.hpp"
#include "detail/util/raise.hpp"
#include "transport/host_stack.hpp"

namespace ccl::inline v1 {
namespace detail {
struct CommunicatorAccess;
}  // namespace detail

/// One rank of a job, which reaches the other ranks through the transport `T`. It takes calls from
/// one thread at a time, except for the members that say otherwise.
///
/// These rules hold for every operation:
/// - Every rank makes the same collective calls in the same order, with the same element type,
///   count, op and root. Ranks that differ get a `mismatch` that names them.
/// - A buffer is a contiguous range of trivially copyable elements or of pairs of them, and must
///   live until the call completes. The input and the output may overlap only in the in-place form.
/// - `how` says how the call runs. By default it works on host memory and returns when this rank's
///   part is done. With `ccl::async` it returns a `Request` at once. With a `cudaStream_t` it works
///   on device memory, in stream order, and returns once it is enqueued.
/// - A form that takes one host value returns the result. It blocks, and so cannot be called inside
///   a group. A `std::array` is one value if it is a temporary, and otherwise a buffer.
/// - A wrong argument throws `invalid_argument` before anything is sent, and leaves the
///   communicator usable. Any other `Error` fails it on all ranks.
/// - `where` is the file and line that error messages give for the call.
template <Transport T = HostStack>
class Communicator : public detail::DefaultStreamCalls<Communicator<T>>, detail::RefusedCalls {
  using ZeroForms = detail::DefaultStreamCalls<Communicator>;
  using Any = detail::AnyCommunicator;
  using Blocking = detail::Blocking;
  using Collective = detail::Collective;
  using NoOp = detail::NoOp;
  using Where = std::source_location;
  template <class How>
  using Outcome = detail::Outcome<How>;

  /// Unlike a `Where`, this cannot be made from the `{}` that stands for a `Config`.
  struct Caller {
    Caller(Where own) : where{own} {}
    Where where;
  };

 public:
  /// Makes an empty communicator, which converts to false.
  Communicator() = default;

  /// Joins as rank `rank` the `size` ranks that were given `id`, and returns when all have joined.
  /// A CUDA stack binds the current device.
  Communicator(const UniqueId& id, int rank, int size, const Config& config = {},
               Where where = Where::current())
      : Communicator{SocketBootstrap{id, rank, size}, config, where} {}

  /// Joins the ranks that meet through `bootstrap`, which gives this one its rank and the size.
  template <class B>
    requires Bootstrap<std::remove_reference_t<B>>
  explicit Communicator(B&& bootstrap,  // NOLINT(bugprone-forwarding-*)
                        Caller caller = Where::current())
      : Communicator{bootstrap, Config{}, caller.where} {}

  /// The same, with settings.
  template <class B>
    requires Bootstrap<std::remove_reference_t<B>>
  Communicator(B&& bootstrap, const Config& config, Where where = Where::current())
      : any_{Any::join(detail::AnyBootstrap::of(bootstrap), config, detail::transport_factory<T>(),
                       where)} {}

  /// Joins the job that mpirun, torchrun or srun started, or that `CCL_RANK` and `CCL_SIZE`
  /// describe. With none of them, the program is one rank.
  static Communicator from_environment(const Config& config = {}, Where where = Where::current()) {
    return wrap(Any::from_environment(config, detail::transport_factory<T>(), where));
  }

  /// Joins the running job that `id` is from, and returns when its members have let this rank in
  /// with `grow`. It fails if they have other settings, if the member that made the ID leaves, or
  /// after `CCL_TIMEOUT`. A CUDA stack binds the current device.
  static Communicator join(const UniqueId& id, const Config& config = {},
                           Where where = Where::current()) {
    return wrap(Any::join_running(&id, config, detail::transport_factory<T>(), where));
  }

  /// The same for the job at `CCL_COMM_ID`, whichever of its ranks are left.
  static Communicator join(const Config& config = {}, Where where = Where::current()) {
    return wrap(Any::join_running(nullptr, config, detail::transport_factory<T>(), where));
  }

  /// Returns a rank for each of the devices, for one thread to drive inside `ccl::group`.
  static std::vector<Communicator> create_all(const std::vector<int>& devices,
                                              const Config& config = {},
                                              Where where = Where::current()) {
    std::vector<Communicator> ranks;
    for (Any& rank : Any::create_all(devices, config, detail::transport_factory<T>(), where))
      ranks.push_back(wrap(std::move(rank)));
    return ranks;
  }
  /// The same for any range of device numbers.
  template <detail::CountRange Devices>
    requires(!std::same_as<Devices, std::vector<int>>)
  static std::vector<Communicator> create_all(const Devices& devices, const Config& config = {},
                                              Where where = Where::current()) {
    std::vector<int> numbers;
    // NOLINTNEXTLINE(performance-inefficient-vector-operation): the range need not know its size.
    for (const auto device : devices) numbers.push_back(static_cast<int>(device));
    return create_all(numbers, config, where);
  }

  Communicator(Communicator&&) noexcept = default;
  Communicator& operator=(Communicator&&) noexcept = default;
  /// Leaves the job. That harms only the ranks that still need this one, which get `peer_lost`.
  ~Communicator() = default;

  /// Returns false if the communicator is empty. One that has failed is not empty.
  explicit operator bool() const noexcept { return any_.core() != nullptr; }

  /// Returns this rank's number, from 0, or -1 if the communicator is empty.
  [[nodiscard]] int rank() const noexcept { return any_.rank(); }
  /// Returns the number of ranks, or 0 if the communicator is empty.
  [[nodiscard]] int size() const noexcept { return any_.size(); }

  /// Returns text for people: each peer's transport and why it was chosen, the rings and trees, and
  /// the algorithm for each size.
  [[nodiscard]] std::string describe() const { return any_.describe(); }

  using RefusedCalls::all_gather, RefusedCalls::all_gather_v, RefusedCalls::all_reduce,
      RefusedCalls::all_to_all, RefusedCalls::all_to_all_v, RefusedCalls::broadcast,
      RefusedCalls::exclusive_scan, RefusedCalls::gather, RefusedCalls::gather_v,
      RefusedCalls::probe, RefusedCalls::recv, RefusedCalls::reduce, RefusedCalls::reduce_scatter,
      RefusedCalls::reduce_scatter_v, RefusedCalls::scan, RefusedCalls::scatter,
      RefusedCalls::scatter_v, RefusedCalls::send;
  using ZeroForms::all_gather, ZeroForms::all_gather_v, ZeroForms::all_reduce,
      ZeroForms::all_to_all, ZeroForms::all_to_all_v, ZeroForms::barrier, ZeroForms::broadcast,
      ZeroForms::gather, ZeroForms::gather_v, ZeroForms::recv, ZeroForms::reduce,
      ZeroForms::reduce_scatter, ZeroForms::reduce_scatter_v, ZeroForms::scatter,
      ZeroForms::scatter_v, ZeroForms::send;

  // An op is taken by value, so that a function's name becomes a pointer.
  // NOLINTBEGIN(performance-unnecessary-value-param)

  /// Reduces all ranks' `in` element by element with `op`, and gives every rank the same result in
  /// `out`. Both have the same size. To work in place, pass one buffer as both.
  template <detail::Range In, detail::Range Out, class Op, detail::CallMode How = Blocking>
  Outcome<How> all_reduce(In&& in, Out&& out, Op op, How how = {}, Where where = Where::current()) {
    return call<Collective::all_reduce, In, Out>({}, in, out, op, how, where);
  }

  /// The in-place form: replaces `inout` with the reduction of all ranks' `inout`.
  template <detail::Range InOut, class Op, detail::CallMode How = Blocking>
    requires(!detail::Range<Op>)
  Outcome<How> all_reduce(InOut&& inout, Op op, How how = {}, Where where = Where::current()) {
    return call<Collective::all_reduce, InOut, InOut>({}, inout, inout, op, how, where);
  }

  /// Reduces one host value from each rank, and returns the result.
  template <detail::SingleValue Value, class Op>
  [[nodiscard]] Value all_reduce(Value value, Op op, Where where = Where::current()) {
    return call_on_value<Collective::all_reduce>({}, value, op, where);
  }
  /// The same for a temporary `std::array`, which counts as one value.
  template <class E, std::size_t N, class Op>
  [[nodiscard]] std::array<E, N> all_reduce(std::array<E, N>&& value, Op op,
                                            Where where = Where::current()) {
    return call_on_value<Collective::all_reduce>({}, value, op, where);
  }

  /// Gives rank r the fold of `in` of the ranks 0 to r, element by element. It folds from the left,
  /// so `op` need not commute. Both buffers have the same size and are in host memory. To work in
  /// place, pass one buffer as both.
  template <detail::Range In, detail::Range Out, class Op, detail::CallMode How = Blocking>
  Outcome<How> scan(In&& in, Out&& out, Op op, How how = {}, Where where = Where::current()) {
    return call<Collective::scan, In, Out>({}, in, out, op, how, where);
  }

  /// The in-place form.
  template <detail::Range InOut, class Op, detail::CallMode How = Blocking>
    requires(!detail::Range<Op>)
  Outcome<How> scan(InOut&& inout, Op op, How how = {}, Where where = Where::current()) {
    return call<Collective::scan, InOut, InOut>({}, inout, inout, op, how, where);
  }

  /// Returns to rank r the fold of the values of the ranks 0 to r.
  template <detail::SingleValue Value, class Op>
  [[nodiscard]] Value scan(Value value, Op op, Where where = Where::current()) {
    return call_on_value<Collective::scan>({}, value, op, where);
  }
  /// The same for a temporary `std::array`, which counts as one value.
  template <class E, std::size_t N, class Op>
  [[nodiscard]] std::array<E, N> scan(std::array<E, N>&& value, Op op,
                                      Where where = Where::current()) {
    return call_on_value<Collective::scan>({}, value, op, where);
  }

  /// Like `scan`, but gives rank r the fold of `init` and the ranks 0 to r - 1. `init` is one
  /// element, which starts the fold at every index. All ranks pass the same.
  template <detail::Range In, detail::Range Out, class Op, detail::CallMode How = Blocking>
  Outcome<How> exclusive_scan(In&& in, Out&& out, const detail::ElementOf<Out>& init, Op op,
                              How how = {}, Where where = Where::current()) {
    return call<Collective::exclusive_scan, In, Out>({}, in, out, op, how, where, &init);
  }

  /// The in-place form.
  template <detail::Range InOut, class Op, detail::CallMode How = Blocking>
  Outcome<How> exclusive_scan(InOut&& inout, const detail::ElementOf<InOut>& init, Op op,
                              How how = {}, Where where = Where::current()) {
    return call<Collective::exclusive_scan, InOut, InOut>({}, inout, inout, op, how, where, &init);
  }

  /// Returns to rank r the fold of `init` and the values of the ranks 0 to r - 1, in the type of
  /// `value`.
  template <detail::SingleValue Value, class Op>
  [[nodiscard]] Value exclusive_scan(Value value, const std::type_identity_t<Value>& init, Op op,
                                     Where where = Where::current()) {
    return call_on_value<Collective::exclusive_scan>({}, value, op, where, &init);
  }
  /// The same for a temporary `std::array`, which counts as one value.
  template <class E, std::size_t N, class Op>
  [[nodiscard]] std::array<E, N> exclusive_scan(std::array<E, N>&& value,
                                                const std::type_identity_t<std::array<E, N>>& init,
                                                Op op, Where where = Where::current()) {
    return call_on_value<Collective::exclusive_scan>({}, value, op, where, &init);
  }
  // NOLINTEND(performance-unnecessary-value-param)

  /// Adds the sum of all ranks' `in` to `residual`, and writes RMSNorm(`residual`) times `weight`
  /// to `out`. A row has as many elements as `weight`. The other three have the same size, in whole
  /// rows, and `out` may be `in`. The elements are `bfloat16`, `float16` or `float`, in device
  /// memory. All ranks pass the same shape and `epsilon`. A row's bits depend on no other row.
  template <detail::Range In, detail::Range Residual, detail::Range Weight, detail::Range Out>
  void all_reduce_rms_norm(In&& in, Residual&& residual, Weight&& weight, Out&& out, float epsilon,
                           detail::Stream stream, Where where = Where::current()) {
    using detail::buffer_of;
    if constexpr (detail::check_norm_types<detail::HasDeviceTransport<T>, In, Residual, Weight,
                                           Out>()) {
      detail::norm_call<detail::ElementOf<Out>>(
          any_, {.input = buffer_of(in), .output = buffer_of(out), .where = where},
          buffer_of(residual), buffer_of(weight), epsilon, stream);
    }
  }

  /// Like `all_reduce`, but only rank `root` gets the result. On the other ranks `out` is not
  /// touched, and may be empty.
  template <detail::Range In, detail::Range Out, class Op, detail::CallMode How = Blocking>
  Outcome<How> reduce(In&& in, Out&& out, Op op, int root, How how = {},
                      Where where = Where::current()) {
    return call<Collective::reduce, In, Out>({.root = root}, in, out, op, how, where);
  }

  /// Copies `in` of rank `root` to `out` on every rank. Both have the same size. On the other ranks
  /// `in` is not read, and may be empty.
  template <detail::Range In, detail::Range Out, detail::CallMode How = Blocking>
  Outcome<How> broadcast(In&& in, Out&& out, int root, How how = {},
                         Where where = Where::current()) {
    return call<Collective::broadcast, In, Out>({.root = root}, in, out, NoOp{}, how, where);
  }

  /// The in-place form: copies `inout` of rank `root` over `inout` on the other ranks.
  template <detail::Range InOut, detail::CallMode How = Blocking>
  Outcome<How> broadcast(InOut&& inout, int root, How how = {}, Where where = Where::current()) {
    return call<Collective::broadcast, InOut, InOut>({.root = root}, inout, inout, NoOp{}, how,
                                                     where);
  }

  /// Returns the value of rank `root`.
  template <detail::SingleValue Value>
  [[nodiscard]] Value broadcast(Value value, int root, Where where = Where::current()) {
    return call_on_value<Collective::broadcast>({.root = root}, value, NoOp{}, where);
  }
  /// The same for a temporary `std::array`, which counts as one value.
  template <class E, std::size_t N>
  [[nodiscard]] std::array<E, N> broadcast(std::array<E, N>&& value, int root,
                                           Where where = Where::current()) {
    return call_on_value<Collective::broadcast>({.root = root}, value, NoOp{}, where);
  }

  /// Gives every rank all ranks' `in`, in rank order. `out` has `size()` times the elements of
  /// `in`. To work in place, pass this rank's part of `out` as `in`.
  template <detail::Range In, detail::Range Out, detail::CallMode How = Blocking>
  Outcome<How> all_gather(In&& in, Out&& out, How how = {}, Where where = Where::current()) {
    return call<Collective::all_gather, In, Out>({}, in, out, NoOp{}, how, where);
  }

  /// Returns all ranks' values, in rank order. Here any `std::array` is one value.
  template <class Value>
    requires(!std::is_pointer_v<Value>)
  [[nodiscard]] std::vector<Value> all_gather(Value value, Where where = Where::current()) {
    if constexpr (!detail::check_value<Value>()) {
      return {};
    } else if constexpr (std::same_as<Value, bool>) {
      // A vector of bool is not contiguous.
      const std::vector<char> all = all_gather(static_cast<char>(value), where);
      return std::vector<bool>(all.begin(), all.end());
    } else {
      std::vector<Value> all(static_cast<std::size_t>(size()), value);
      if (any_.can_return_value(where)) all_gather(std::span{&value, 1}, all, Blocking{}, where);
      return all;
    }
  }

  /// Like `all_gather`, but only rank `root` gets the result. On the other ranks `out` is not
  /// touched, and may be empty.
  template <detail::Range In, detail::Range Out, detail::CallMode How = Blocking>
  Outcome<How> gather(In&& in, Out&& out, int root, How how = {}, Where where = Where::current()) {
    return call<Collective::gather, In, Out>({.root = root}, in, out, NoOp{}, how, where);
  }

  /// Reduces all ranks' `in` with `op`, and gives rank r the r-th part of the result. `in` has
  /// `size()` times the elements of `out`. To work in place, pass this rank's part of `in` as
  /// `out`.
  template <detail::Range In, detail::Range Out, class Op, detail::CallMode How = Blocking>
  Outcome<How> reduce_scatter(In&& in, Out&& out, Op op, How how = {},
                              Where where = Where::current()) {
    return call<Collective::reduce_scatter, In, Out>({}, in, out, op, how, where);
  }

  /// Gives rank r the r-th part of `in` of rank `root`, which has `size()` times the elements of
  /// `out`. On the other ranks `in` is not read, and may be empty. To work in place, pass this
  /// rank's part of `in` as `out`.
  template <detail::Range In, detail::Range Out, detail::CallMode How = Blocking>
  Outcome<How> scatter(In&& in, Out&& out, int root, How how = {}, Where where = Where::current()) {
    return call<Collective::scatter, In, Out>({.root = root}, in, out, NoOp{}, how, where);
  }

  /// Sends the r-th part of `in` to rank r, and receives the r-th part of `out` from it. Both have
  /// the same size, a multiple of `size()`. To work in place, pass one buffer as both.
  template <detail::Range In, detail::Range Out, detail::CallMode How = Blocking>
  Outcome<How> all_to_all(In&& in, Out&& out, How how = {}, Where where = Where::current()) {
    return call<Collective::all_to_all, In, Out>({}, in, out, NoOp{}, how, where);
  }

  /// Like `all_gather`, but rank r contributes `counts[r]` elements, and `out` has their sum. All
  /// ranks pass the same counts.
  template <detail::Range In, detail::Range Out, detail::CountRange Counts,
            detail::CallMode How = Blocking>
  Outcome<How> all_gather_v(In&& in, Out&& out, Counts&& counts, How how = {},
                            Where where = Where::current()) {
    const detail::CountList list = detail::counts_of(counts);
    return call<Collective::all_gather_v, In, Out>({.counts = &list}, in, out, NoOp{}, how, where);
  }

  /// Like `reduce_scatter`, but rank r gets `counts[r]` elements, and `in` has their sum. All ranks
  /// pass the same counts.
  template <detail::Range In, detail::Range Out, detail::CountRange Counts, class Op,
            detail::CallMode How = Blocking>
  Outcome<How> reduce_scatter_v(In&& in, Out&& out, Counts&& counts, Op op, How how = {},
                                Where where = Where::current()) {
    const detail::CountList list = detail::counts_of(counts);
    return call<Collective::reduce_scatter_v, In, Out>({.counts = &list}, in, out, op, how, where);
  }

  /// Like `gather`, but rank r contributes `counts[r]` elements, and `out` has their sum. Only rank
  /// `root` looks at `counts` and `out`.
  template <detail::Range In, detail::Range Out, detail::CountRange Counts = detail::BracedCounts,
            detail::CallMode How = Blocking>
  Outcome<How> gather_v(In&& in, Out&& out, Counts&& counts, int root, How how = {},
                        Where where = Where::current()) {
    const detail::CountList list = detail::counts_of(counts);
    return call<Collective::gather_v, In, Out>({.root = root, .counts = &list}, in, out, NoOp{},
                                               how, where);
  }

  /// Like `scatter`, but rank r gets `counts[r]` elements, and `in` has their sum. Only rank `root`
  /// looks at `counts` and `in`.
  template <detail::Range In, detail::Range Out, detail::CountRange Counts = detail::BracedCounts,
            detail::CallMode How = Blocking>
  Outcome<How> scatter_v(In&& in, Out&& out, Counts&& counts, int root, How how = {},
                         Where where = Where::current()) {
    const detail::CountList list = detail::counts_of(counts);
    return call<Collective::scatter_v, In, Out>({.root = root, .counts = &list}, in, out, NoOp{},
                                                how, where);
  }

  /// Like `all_to_all`, but sends `in_counts[r]` elements to rank r and receives `out_counts[r]`
  /// from it. Parts are packed in rank order. `in_counts[r]` must equal `out_counts[rank()]` on
  /// rank r. It works in place only if the two lists are equal.
  template <detail::Range In, detail::CountRange InCounts, detail::Range Out,
            detail::CountRange OutCounts, detail::CallMode How = Blocking>
  Outcome<How> all_to_all_v(In&& in, InCounts&& in_counts, Out&& out, OutCounts&& out_counts,
                            How how = {}, Where where = Where::current()) {
    const std::array lists{detail::counts_of(in_counts), detail::counts_of(out_counts)};
    return call<Collective::all_to_all_v, In, Out>({.counts = lists.data()}, in, out, NoOp{}, how,
                                                   where);
  }

  /// The same with counts in device memory, so that a graph can replay it with other counts. Its
  /// kernel reads `in_counts`, and writes to `out_counts` how many elements each rank has sent.
  /// `in` and `out` may be larger than the counts need, and must not overlap. If one is too small,
  /// all ranks get a `mismatch` that names its rank, and nothing past it is touched.
  template <detail::Range In, class InCount, detail::Range Out, class OutCount>
  void all_to_all_v(In&& in, OnDevice<InCount> in_counts, Out&& out, OnDevice<OutCount> out_counts,
                    detail::Stream stream, Where where = Where::current()) {
    const detail::StreamWithCounts how{stream, in_counts, std::ranges::size(in), out_counts,
                                       std::ranges::size(out)};
    call<Collective::all_to_all_v, In, Out>({}, in, out, NoOp{}, how, where);
  }

  /// Sends `in` to rank `peer`, which must `recv` the same number and type of elements. Messages
  /// between two ranks arrive in order. It may wait for the `recv`, so put an exchange, or a send
  /// to oneself, in a `ccl::group`.
  template <detail::Range In, detail::CallMode How = Blocking>
  Outcome<How> send(In&& in, int peer, How how = {}, Where where = Where::current()) {
    using None = std::span<detail::ElementOf<In>>;
    None none;
    return call<Collective::transfer, In, None>({.root = peer, .sends = true}, in, none, NoOp{},
                                                how, where);
  }

  /// Receives into `out` the next message that rank `peer` sends, which must have the same number
  /// and type of elements. On host memory, `peer` may be `ccl::any_source`.
  template <detail::Range Out, detail::CallMode How = Blocking>
  Outcome<How> recv(Out&& out, int peer, How how = {}, Where where = Where::current()) {
    using None = std::span<detail::ElementOf<Out>>;
    None none;
    return call<Collective::transfer, None, Out>({.root = peer}, none, out, NoOp{}, how, where);
  }

  /// Like `send`, but only a `recv` with the same tag takes the message. Messages with one tag
  /// arrive in order, and others may overtake them. It works on host memory.
  template <detail::Range In, detail::CallMode How = Blocking>
  Outcome<How> send(In&& in, int peer, Tag tag, How how = {}, Where where = Where::current()) {
    if constexpr (detail::check_tagged<How>()) {
      using None = std::span<detail::ElementOf<In>>;
      None none;
      return call<Collective::transfer, In, None>({.tag = tag.value(), .root = peer, .sends = true},
                                                  in, none, NoOp{}, how, where);
    }
  }

  /// Like `recv`, but takes the next message that has this tag. It works on host memory.
  template <detail::Range Out, detail::CallMode How = Blocking>
  Outcome<How> recv(Out&& out, int peer, Tag tag, How how = {}, Where where = Where::current()) {
    if constexpr (detail::check_tagged<How>()) {
      using None = std::span<detail::ElementOf<Out>>;
      None none;
      return call<Collective::transfer, None, Out>({.tag = tag.value(), .root = peer}, none, out,
                                                   NoOp{}, how, where);
    }
  }

  /// Waits for a host message with this tag from rank `peer`, or from `ccl::any_source`, that no
  /// pending receive takes. Returns its source and size, and leaves it for the next `recv` with
  /// that source and tag. It blocks, and so cannot be called inside a group.
  MessageInfo probe(int peer, Tag tag = Tag{0}, Where where = Where::current()) {
    return any_.probe(peer, tag, where);
  }

  /// Completes on no rank until every rank has called it.
  template <detail::CallMode How = Blocking>
  Outcome<How> barrier(How how = {}, Where where = Where::current()) {
    using None = std::span<std::byte>;
    None none;
    return call<Collective::barrier, None, None>({}, none, none, NoOp{}, how, where);
  }

  /// Collective. Returns a communicator of the ranks that pass the same `color`, ordered by `key`
  /// and then by rank. A negative colour gives an empty one. Inside a group, the result is empty
  /// until the group ends.
  [[nodiscard]] Communicator split(int color, int key, Where where = Where::current()) {
    return wrap(any_.split(color, key, where));
  }

  /// The survivors of a failure call this to get a working communicator, in their old order. They
  /// must be a majority of the ranks not known to be dead, and a rank that is left out gets an
  /// error. Nobody waits for the `excluded` ranks, which must be the same on all. Inside a group,
  /// the result is empty until the group ends.
  [[nodiscard]] Communicator shrink(const std::vector<int>& excluded = {},
                                    Where where = Where::current()) {
    return wrap(any_.shrink(excluded, where));
  }

  /// Returns an ID with which any number of newcomers can `join`. It passes on to the results of
  /// `shrink` and `grow`, and is good for as long as this rank holds the latest of them.
  [[nodiscard]] UniqueId invite(Where where = Where::current()) { return any_.invite(where); }

  /// Collective. Returns how many newcomers wait in `join`, the same on every rank. From the first
  /// call on, a job with `CCL_COMM_ID` takes newcomers there. It cannot be called inside a group.
  [[nodiscard]] int waiting(Where where = Where::current()) { return any_.waiting(where); }

  /// Collective. Returns a communicator of these ranks, with their numbers, followed by the
  /// newcomers that wait. One that dies or cannot join is left out, so the size may stay the same.
  /// If it throws, this communicator has failed and can be shrunk. Inside a group, the result is
  /// empty until the group ends.
  [[nodiscard]] Communicator grow(Where where = Where::current()) { return wrap(any_.grow(where)); }

  /// Collective. Lets ranks in other processes reach a device buffer directly, which saves large
  /// calls a copy, or lets RDMA send straight from a host buffer. The buffer must outlive the
  /// result.
  template <detail::Range R>
  [[nodiscard]] Registration register_buffer(R&& range, Where where = Where::current()) {
    if constexpr (detail::check_buffer<R>()) {
      return any_.register_buffer(detail::buffer_of(range), sizeof(detail::ElementOf<R>), where);
    } else {
      return {};
    }
  }

  /// Collective. Lets your own kernels reach every rank's buffer, through the result's `view()`.
  /// The buffers are from cudaMalloc and have the same size and type. Throws `invalid_argument` on
  /// all ranks if there are more than 16, or if two have no peer access. Inside a group, the result
  /// is empty until the group ends.
  template <detail::Range R>
  [[nodiscard]] Window<detail::ElementOf<R>> register_window(R&& range,
                                                             Where where = Where::current()) {
    using E = detail::ElementOf<R>;
    static_assert(detail::HasDeviceTransport<T>,
                  "ccl: a window needs a stack with CudaP2p, such as ccl::CudaStack");
    static_assert(detail::Writable<R>, "ccl: a window's buffer must not be const");
    if constexpr (detail::check_buffer<R>()) {
      return Window<E>{any_.register_window({.input = detail::buffer_of(range),
                                             .element = detail::Element<E>::kind,
                                             .element_size = sizeof(E),
                                             .where = where})};
    } else {
      return {};
    }
  }

  /// Fails the communicator on every rank, and ends the calls that are waiting. Any thread may call
  /// it.
  void abort() noexcept { any_.abort(); }

  /// Waits for the calls that were given a stream and for replays of graphs, and then does `check`.
  void synchronize(Where where = Where::current()) { any_.synchronize(where); }

  /// Throws a failure that happened in the background or on a stream. Any thread may call it.
  void check(Where where = Where::current()) const { any_.check(where); }

  /// Returns the code of the error that `check` would throw, if any. Any thread may call it.
  [[nodiscard]] std::optional<Errc> status() const noexcept { return any_.status(); }

  /// Replaces `CCL_TIMEOUT` for this rank's operations on this communicator, those in progress too.
  /// Zero disables it. Any thread may call it.
  void set_timeout(std::chrono::milliseconds timeout, Where where = Where::current()) {
    any_.set_timeout(timeout, where);
  }

  /// Returns the error that a timeout would give now, or the failure if there is one, and fails
  /// nothing. It is empty unless a call has waited for 100 ms. It asks other ranks, and gives one
  /// that is silent a second. Any thread may call it.
  [[nodiscard]] std::optional<Error> diagnose() const { return any_.diagnose(); }

 private:
  friend detail::CommunicatorAccess;

  static Communicator wrap(Any any) {
    Communicator comm;
    comm.any_ = std::move(any);
    return comm;
  }

  template <Collective Kind, class In, class Out, class Op, class How>
  Outcome<How> call(detail::Arguments&& given, std::remove_reference_t<In>& in,
                    std::remove_reference_t<Out>& out, const Op& op, const How& how,
                    const Where& where, const detail::ElementOf<Out>* init = nullptr) {
    given.where = where;
    return detail::typed_call<detail::HasDeviceTransport<T>, Kind, In, Out>(any_, given, in, out,
                                                                            op, how, init);
  }

  template <Collective Kind, class Value, class Op>
  Value call_on_value(detail::Arguments&& given, Value& value, const Op& op, const Where& where,
                      const Value* init = nullptr) {
    using One = std::span<Value>;
    One one{std::addressof(value), 1};
    if (any_.can_return_value(where))
      call<Kind, One, One>(std::move(given), one, one, op, Blocking{}, where, init);
    return std::move(value);
  }

  Any any_;
};

/// Lets `run_local` and the drop-in library reach the runtime behind a communicator.
struct detail::CommunicatorAccess {
  template <Transport T>
  static AnyCommunicator& any(Communicator<T>& comm) {
    return comm.any_;
  }
};

}  // namespace ccl::inline v1

#if defined(CCL_INCLUDE_IMPL)
#include "impl/communicator.hpp"
#endif
