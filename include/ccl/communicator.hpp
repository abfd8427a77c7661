#pragma once

#include <concepts>
#include <memory>
#include <optional>
#include <source_location>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "detail/api/default_stream.hpp"
#include "detail/api/issue.hpp"
#include "detail/comm/launching.hpp"
#include "detail/comm/shrink.hpp"
#include "detail/comm/split.hpp"
#include "registration.hpp"
#include "transport/host_stack.hpp"

namespace ccl::inline v1 {
namespace detail {
struct CommunicatorAccess;
}  // namespace detail

/// One rank of a job. It takes calls from one thread at a time, `abort`, `check` and `status`
/// aside.
///
/// An operation's last argument says how it runs: nothing (host memory, returns when done),
/// `ccl::async` (host memory, returns a Request) or a `cudaStream_t` (device memory, in stream
/// order). docs/reference.md has the rules for each. `where` is for error messages.
template <Transport T = HostStack>
class Communicator : public detail::DefaultStreamCalls<Communicator<T>> {
  using ZeroForms = detail::DefaultStreamCalls<Communicator>;
  using Blocking = detail::Blocking;
  using Collective = detail::Collective;
  using NoOp = detail::NoOp;
  using Where = std::source_location;
  template <class How>
  using Outcome = detail::Outcome<How>;

  /// Unlike a `Where`, it cannot be made from the `{}` that stands for a `Config`.
  struct Caller {
    Caller(Where own) : where{own} {}
    Where where;
  };

 public:
  /// An empty one.
  Communicator() = default;

  /// Returns when all `size` ranks have joined. A CUDA stack binds the current device.
  Communicator(const UniqueId& id, int rank, int size, const Config& config = {},
               Where where = Where::current())
      : Communicator{SocketBootstrap{id, rank, size}, config, where} {}

  template <class B>
    requires Bootstrap<std::remove_reference_t<B>>
  explicit Communicator(B&& bootstrap,  // NOLINT(bugprone-forwarding-*)
                        Caller caller = Where::current())
      : Communicator{bootstrap, Config{}, caller.where} {}

  template <class B>
    requires Bootstrap<std::remove_reference_t<B>>
  Communicator(B&& bootstrap, const Config& config, Where where = Where::current())
      : Communicator{detail::join<T>(bootstrap, config), where} {}

  /// Joins the job that mpirun, torchrun or srun started, or that `CCL_RANK` and `CCL_SIZE`
  /// describe. With none of them, the program is one rank.
  static Communicator from_environment(const Config& config = {}, Where where = Where::current()) {
    return Communicator{detail::join_launched_job<T>(config, where), where};
  }

  /// One rank for each device, for one thread to drive inside `ccl::group`.
  static std::vector<Communicator> create_all(const std::vector<int>& devices,
                                              const Config& config = {},
                                              Where where = Where::current()) {
    std::vector<Communicator> ranks(devices.size());
    std::vector<MaybeError> errors(devices.size() + 1);
    errors.back() = detail::join_as_threads<T>(devices, config, [&](int rank, auto core) {
      if (core)
        ranks[static_cast<std::size_t>(rank)] = Communicator{std::move(core), where};
      else
        errors[static_cast<std::size_t>(rank)] = core.error();
    });
    for (const MaybeError& error : errors) {
      if (!error) continue;
      detail::raise(detail::located(*error, where));
      return {};
    }
    return ranks;
  }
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
  ~Communicator() = default;

  explicit operator bool() const noexcept { return core() != nullptr; }

  /// -1 if empty.
  [[nodiscard]] int rank() const noexcept { return core() ? core()->rank() : -1; }
  /// 0 if empty.
  [[nodiscard]] int size() const noexcept { return core() ? core()->size() : 0; }

  /// For people to read: each peer's transport and why, the rings and trees, the algorithms.
  [[nodiscard]] std::string describe() const {
    return core() ? detail::describe(*core()) : "an empty communicator\n";
  }

  using ZeroForms::all_gather, ZeroForms::all_gather_v, ZeroForms::all_reduce,
      ZeroForms::all_to_all, ZeroForms::all_to_all_v, ZeroForms::barrier, ZeroForms::broadcast,
      ZeroForms::gather, ZeroForms::recv, ZeroForms::reduce, ZeroForms::reduce_scatter,
      ZeroForms::reduce_scatter_v, ZeroForms::scatter, ZeroForms::send;

  // An op is taken by value, so that a function's name becomes a pointer.
  // NOLINTBEGIN(performance-unnecessary-value-param)

  template <detail::Range In, detail::Range Out, class Op, detail::CallMode How = Blocking>
  Outcome<How> all_reduce(In&& in, Out&& out, Op op, How how = {}, Where where = Where::current()) {
    return issue<In, Out>({Collective::all_reduce}, in, out, op, how, where);
  }

  template <detail::Range InOut, class Op, detail::CallMode How = Blocking>
    requires(!detail::Range<Op>)
  Outcome<How> all_reduce(InOut&& inout, Op op, How how = {}, Where where = Where::current()) {
    return issue<InOut, InOut>({Collective::all_reduce}, inout, inout, op, how, where);
  }

  /// Reduces one host value, and returns the result.
  template <class Value, class Op>
    requires(!detail::Range<Value> && !std::is_pointer_v<Value>)
  [[nodiscard]] Value all_reduce(Value value, Op op, Where where = Where::current()) {
    if (detail::open_group == nullptr) {
      all_reduce(std::span{&value, 1}, op, Blocking{}, where);
    } else {
      detail::raise_from(
          core_, detail::invalid_argument("all_reduce cannot return a value inside a group"),
          where);
    }
    return value;
  }
  // NOLINTEND(performance-unnecessary-value-param)

  template <detail::Range In, detail::Range Out, class Op, detail::CallMode How = Blocking>
  Outcome<How> reduce(In&& in, Out&& out, Op op, int root, How how = {},
                      Where where = Where::current()) {
    return issue<In, Out>({.collective = Collective::reduce, .root = root}, in, out, op, how,
                          where);
  }

  template <detail::Range In, detail::Range Out, detail::CallMode How = Blocking>
  Outcome<How> broadcast(In&& in, Out&& out, int root, How how = {},
                         Where where = Where::current()) {
    return issue<In, Out>({.collective = Collective::broadcast, .root = root}, in, out, NoOp{}, how,
                          where);
  }

  template <detail::Range InOut, detail::CallMode How = Blocking>
  Outcome<How> broadcast(InOut&& inout, int root, How how = {}, Where where = Where::current()) {
    return issue<InOut, InOut>({.collective = Collective::broadcast, .root = root}, inout, inout,
                               NoOp{}, how, where);
  }

  template <detail::Range In, detail::Range Out, detail::CallMode How = Blocking>
  Outcome<How> all_gather(In&& in, Out&& out, How how = {}, Where where = Where::current()) {
    return issue<In, Out>({Collective::all_gather}, in, out, NoOp{}, how, where);
  }

  template <detail::Range In, detail::Range Out, detail::CallMode How = Blocking>
  Outcome<How> gather(In&& in, Out&& out, int root, How how = {}, Where where = Where::current()) {
    return issue<In, Out>({.collective = Collective::gather, .root = root}, in, out, NoOp{}, how,
                          where);
  }

  template <detail::Range In, detail::Range Out, class Op, detail::CallMode How = Blocking>
  Outcome<How> reduce_scatter(In&& in, Out&& out, Op op, How how = {},
                              Where where = Where::current()) {
    return issue<In, Out>({Collective::reduce_scatter}, in, out, op, how, where);
  }

  template <detail::Range In, detail::Range Out, detail::CallMode How = Blocking>
  Outcome<How> scatter(In&& in, Out&& out, int root, How how = {}, Where where = Where::current()) {
    return issue<In, Out>({.collective = Collective::scatter, .root = root}, in, out, NoOp{}, how,
                          where);
  }

  template <detail::Range In, detail::Range Out, detail::CallMode How = Blocking>
  Outcome<How> all_to_all(In&& in, Out&& out, How how = {}, Where where = Where::current()) {
    return issue<In, Out>({Collective::all_to_all}, in, out, NoOp{}, how, where);
  }

  template <detail::Range In, detail::Range Out, detail::CountRange Counts,
            detail::CallMode How = Blocking>
  Outcome<How> all_gather_v(In&& in, Out&& out, Counts&& counts, How how = {},
                            Where where = Where::current()) {
    const detail::CountList list = detail::counts_of(counts);
    return issue<In, Out>({.collective = Collective::all_gather_v, .counts = &list}, in, out,
                          NoOp{}, how, where);
  }

  template <detail::Range In, detail::Range Out, detail::CountRange Counts, class Op,
            detail::CallMode How = Blocking>
  Outcome<How> reduce_scatter_v(In&& in, Out&& out, Counts&& counts, Op op, How how = {},
                                Where where = Where::current()) {
    const detail::CountList list = detail::counts_of(counts);
    return issue<In, Out>({.collective = Collective::reduce_scatter_v, .counts = &list}, in, out,
                          op, how, where);
  }

  template <detail::Range In, detail::CountRange InCounts, detail::Range Out,
            detail::CountRange OutCounts, detail::CallMode How = Blocking>
  Outcome<How> all_to_all_v(In&& in, InCounts&& in_counts, Out&& out, OutCounts&& out_counts,
                            How how = {}, Where where = Where::current()) {
    const std::array lists{detail::counts_of(in_counts), detail::counts_of(out_counts)};
    return issue<In, Out>({.collective = Collective::all_to_all_v, .counts = lists.data()}, in, out,
                          NoOp{}, how, where);
  }

  template <detail::Range In, detail::CallMode How = Blocking>
  Outcome<How> send(In&& in, int peer, How how = {}, Where where = Where::current()) {
    using None = std::span<detail::ElementOf<In>>;
    None none;
    return issue<In, None>({.collective = Collective::transfer, .root = peer, .sends = true}, in,
                           none, NoOp{}, how, where);
  }

  template <detail::Range Out, detail::CallMode How = Blocking>
  Outcome<How> recv(Out&& out, int peer, How how = {}, Where where = Where::current()) {
    using None = std::span<detail::ElementOf<Out>>;
    None none;
    return issue<None, Out>({.collective = Collective::transfer, .root = peer}, none, out, NoOp{},
                            how, where);
  }

  template <detail::CallMode How = Blocking>
  Outcome<How> barrier(How how = {}, Where where = Where::current()) {
    using None = std::span<std::byte>;
    None none;
    return issue<None, None>({Collective::barrier}, none, none, NoOp{}, how, where);
  }

  /// Collective. The ranks of each colour form a communicator, ordered by key and then by rank. A
  /// negative colour gives an empty one. Inside a group, it is empty until the group ends.
  [[nodiscard]] Communicator split(int color, int key, Where where = Where::current()) {
    Communicator child;
    child.core_ = std::make_shared<detail::CoreSlot>();
    detail::issue_task(core_, "split", where,
                       [color, key, slot = child.core_](detail::Core& parent) {
                         return detail::make_child<T>(*slot, parent, [&](auto transport) {
                           return detail::Split::run(parent, color, key, transport);
                         });
                       });
    return child;
  }

  /// Called by the survivors of a failure. Returns a working communicator of them, in their old
  /// order. They must be a majority of the ranks not known to be dead, and a rank that is left out
  /// gets an error. Nobody waits for the `excluded`, who must be the same on all. Inside a group,
  /// it is empty until the group ends.
  [[nodiscard]] Communicator shrink(const std::vector<int>& excluded = {},
                                    Where where = Where::current()) {
    Communicator child;
    child.core_ = std::make_shared<detail::CoreSlot>();
    const auto step = [excluded, slot = child.core_](detail::Core& parent) {
      MaybeError error = detail::make_child<T>(*slot, parent, [&](auto transport) {
        return detail::Shrink::run(parent, excluded, transport);
      });
      if (const MaybeError cause = parent.control().health().recorded())
        parent.unseen->tell(*cause);
      return error;
    };
    detail::issue_task(core_, "shrink", where, step, true);
    return child;
  }

  /// Collective. Lets ranks in other processes reach a device buffer directly, which saves large
  /// calls a copy. RDMA sends straight from a host buffer. The buffer must outlive the result.
  template <detail::Range R>
  [[nodiscard]] Registration register_buffer(R&& range, Where where = Where::current()) {
    const auto state = std::make_shared<detail::RegistrationState>();
    if constexpr (detail::check_buffer<R>()) {
      const std::span<const detail::ElementOf<R>> elements{range};
      detail::issue_task(
          core_, "register_buffer", where, [elements, state](detail::Core& own) -> MaybeError {
            if (elements.size() >= detail::impossible_bytes / sizeof(elements[0]))
              return detail::invalid_argument("register_buffer: no memory can hold {} elements",
                                              elements.size());
            const ByteView bytes = std::as_bytes(elements);
            MaybeError error = own.register_buffer(bytes, state->hold);
            state->done = !error;
            return error;
          });
    }
    return detail::RegistrationAccess::make(state);
  }

  /// Fails the communicator on every rank, and ends the calls that wait. Any thread.
  void abort() noexcept {
    if (!core() || !core()->guard.original()) return;
    core()->unseen->dismiss();
    core()->control().fail({Errc::aborted, detail::text("rank {} aborted", rank()), rank()});
    if (core()->device) core()->device->release_streams();
  }

  /// Waits for the calls that were given a stream and for replays of graphs, and then does `check`.
  void synchronize(Where where = Where::current()) {
    MaybeError refusal;
    if (core() && core()->guard.original() && core()->device) {
      detail::CallGuard guard;
      refusal = core()->enter(guard, "synchronize", where);
      if (!refusal) core()->device->synchronize();
    }
    refusal ? detail::raise_from(core_, *refusal, where) : check(where);
  }

  /// Throws a failure that happened in the background or on a stream. Any thread.
  void check(Where where = Where::current()) const {
    const MaybeError error = core() ? core()->failure() : detail::no_communicator();
    if (error) detail::raise_from(core_, *error, where);
  }

  /// What `check` would throw, if anything. Any thread.
  [[nodiscard]] std::optional<Errc> status() const noexcept {
    if (!core()) return Errc::invalid_argument;
    const MaybeError error = core()->failure();
    if (error) core()->unseen->tell(*error);
    return error ? std::optional{error->code()} : std::nullopt;
  }

 private:
  friend detail::CommunicatorAccess;

  Communicator(Result<detail::CoreSlot> joined, const Where& where) {
    if (joined) {
      core_ = std::make_shared<detail::CoreSlot>(std::move(*joined));
    } else {
      detail::raise(detail::located(joined.error(), where));
    }
  }

  [[nodiscard]] detail::Core* core() const noexcept { return core_ ? core_->get() : nullptr; }

  /// `In` and `Out` are the types as they were passed, so that a temporary is still seen as one.
  template <class In, class Out, class Op, class How>
  Outcome<How> issue(detail::Arguments&& given, std::remove_reference_t<In>& in,
                     std::remove_reference_t<Out>& out, const Op& op, const How& how,
                     const Where& where) {
    given.where = where;
    return detail::issue<detail::HasDeviceTransport<T>>(core_, given, std::forward<In>(in),
                                                        std::forward<Out>(out), op, how);
  }

  detail::CoreHandle core_;
};

namespace detail {

struct CommunicatorAccess {
  template <Transport T>
  static Communicator<T> adopt(Result<CoreSlot> joined, const std::source_location& where = {}) {
    return Communicator<T>{std::move(joined), where};
  }

  template <Transport T>
  static Core& core(Communicator<T>& communicator) {
    return *communicator.core();
  }
};

}  // namespace detail
}  // namespace ccl::inline v1
