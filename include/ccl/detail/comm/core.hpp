#pragma once

#include "../api/any_communicator.hpp"
#include "../transport/shm/thread_link.hpp"
#include "../util/profiler_range.hpp"
#include "call_checker.hpp"
#include "call_guard.hpp"
#include "overlap.hpp"
#include "route_cache.hpp"
#include "route_planner.hpp"

namespace ccl::inline v1::detail {

/// See `HasDeviceTransport`. impl/cuda.hpp has the one instance.
struct DeviceBackend {
  Result<int> (*count)();
  MaybeError (*select)(int device);
  /// Runs `body` with `device` current.
  MaybeError (*on_device)(int device, const Function<MaybeError()>& body);
  RoutePlanner::ReadGpus read_gpus;
  Result<std::unique_ptr<DeviceExecutor>> (*start)(const DeviceStart& start);
};

/// See `control_sockets`.
struct ControlSockets {
  MaybeError (*listen)(Membership&);
  std::unique_ptr<ControlChannel> (*make_control_channel)(Membership&);
};

class NewcomerQueue;

/// How newcomers reach a rank. A shrink or a grow passes it on to the new communicator.
struct Admission {
  /// A shared_ptr erases the destructor, so a program that never grows has none of that code.
  std::shared_ptr<NewcomerQueue> queue{};
  /// The address in CCL_COMM_ID is for the whole job, and so not for a split.
  bool may_use_comm_id = false;
};

[[gnu::cold]] inline Error forked_error() {
  return invalid_argument("the communicator belongs to the process that this one was forked from");
}

/// Adds the call's file and line to an `invalid_argument`. Other errors already name their calls.
[[gnu::cold]] inline Error located(const Error& error, const std::source_location& where) {
  if (error.code() != Errc::invalid_argument || where.line() == 0) return error;
  return {error.code(),
          text("{} (called at {})", error.what(), call_site_text(where.file_name(), where.line())),
          error.culprit()};
}

/// Everything that a communicator owns, like NCCL's `ncclComm`. `Init` fills it in.
struct Core final : HostNetwork {
  explicit Core(std::shared_ptr<Membership> own) : own_membership{std::move(own)} {}

  /// Peers are told that this rank leaves before the links close, so that they know why.
  ~Core() override {
    const bool was_initialised = exit_hooks[0].has_value();
    for (std::optional<ExitHook>& hook : exit_hooks) hook.reset();
    if (was_initialised && std::uncaught_exceptions() > exceptions) unwind();
    CallCounts calls{.has_device = device ? 1U : 0U};
    if (host) {
      host->stop();
      calls.host = host->engine().completed_calls();
    }
    if (device) {
      calls.device = device->drain();
      device->stop_sending();
    }
    if (was_initialised) {
      check_at_end();
      std::shared_ptr<Latch> settled;
      control().loop().run_now([&] { settled = membership.transfers.exchange_totals(); });
      settled->wait();
    }
    spare_calls.available.clear();
    spare_calls.returned.clear();
    if (unchecked.use_count() > 1) unchecked->check_at_exit();
    if (!has_successor) control().leave(calls);
    if (host) host->close();
  }

  /// A digest of the executable or library that made the communicator, and its complement. The AND
  /// of all ranks' values equals this one only if they all run the same file.
  [[nodiscard]] std::uint64_t module_flags() const {
    const Module module = Module::containing(reinterpret_cast<std::uintptr_t>(factory.make));
    const auto digest = static_cast<std::uint32_t>(module.digest);
    return std::uint64_t{digest} << 32 | ~digest;
  }

  /// Called when all ranks have joined.
  void finish_init(bool runs_one_module) {
    compares_types = runs_one_module;
    unchecked->identify(control().attribution().id());
    for (const PeerInfo& peer_info : membership.peer_infos)
      spans_processes = spans_processes || peer_info.peer.process != membership.self.process;
    const auto look_for_losses = [this] {
      check_at_end();
      unchecked->print_if_unchecked();
      return membership.transfers.exchange_totals();
    };
    exit_hooks[0].emplace(look_for_losses, ExitHook::Stage::prepare);
    exit_hooks[1].emplace([this] {
      if (device) device->stop_sending();
      return control().announce_exit({host->engine().completed_calls()});
    });
  }

  /// Looks for calls that failed, and completes the counts of transfers. It does not wait for
  /// peers, or call CUDA.
  void check_at_end() {
    if (host->engine().has_failed_call() || (device && device->has_failed_call())) {
      // The control thread may not have read the kernel's report yet.
      if (device) device->collect_faults();
      unchecked->record(control().health().recorded().value_or(
          Error{Errc::system, "a kernel gave up as the process was exiting"}));
    }
    if (device) device->count_replays();
  }

  /// Called when an exception is ending this rank, which must not wait for its peers.
  [[gnu::cold]] void unwind() {
    unchecked->dismiss();
    membership.transfers.signals().announce_exception();
    if (device && !device->is_idle()) abort_on_exception("a call with a stream");
  }

  [[gnu::cold]] void abort_on_exception(const std::string& call) {
    control().fail({Errc::aborted,
                    text("{} threw an exception while {} was pending",
                         describe_rank(membership.self, rank()), call),
                    rank()});
  }

  /// Keeps other threads out for as long as `held` lives.
  MaybeError enter(CallGuard& held, const char* name, const std::source_location& where) {
    // A forked child must take no lock, since a thread that it does not have may hold it.
    if (!guard.original()) return forked_error();
    if (held.enter(current_call, name, where)) return std::nullopt;
    return held.retry(current_call, name, where);
  }

  [[nodiscard]] ControlPlane& control() { return membership.control; }
  [[nodiscard]] int rank() const { return membership.control.rank(); }
  [[nodiscard]] int size() const { return membership.control.size(); }

  /// Returns why the communicator has failed, if it has. Any thread may call this.
  MaybeError failure() {
    if (!guard.original()) return forked_error();
    if (device) device->collect_faults();
    if (!control().health().failed()) return std::nullopt;
    return control().health().failure();
  }

  /// Makes every check that precedes a call. The resulting call points into `parts`.
  MaybeError admit(Arguments& given, bool on_device, Call& call) {
    if (MaybeError error = failure()) return error;
    membership.related_comms.on_call();
    membership.monitor.on_call(on_device);
    if (MaybeError error = check(given, on_device, call)) return error;
    if (!pending.may_overlap(call.read) && !pending.may_overlap(call.written)) return std::nullopt;
    return pending.check({&call, &call.signature, this, on_device});
  }

  /// Returns a call for a group or a request. It stays in `spare_calls` until it is popped.
  Deferred& spare_call() {
    if (spare_calls.available.empty()) add_spare_call();
    return spare_calls.available.front();
  }

  [[gnu::noinline]] void add_spare_call() {
    const HostExecutor::Turn turn{*host};
    spare_calls.collect();
    if (spare_calls.available.empty())
      spare_calls.available.push(*new Deferred{*this, host, unchecked});
  }

  [[gnu::always_inline]] MaybeError check(Arguments& given, bool on_device, Call& call) {
    if (!compares_types) given.type_digest = 0;
    if (folds_pairwise && given.op != OpCode::none && !is_scan(given.collective) &&
        (given.flags & CallFlag::reproducible) == 0)
      given.flags |= CallFlag::pairwise;
    if (MaybeError error = CallChecker{given, rank(), size(), counts, parts}.check(call))
      return error;
    if (given.holds_addresses &&
        (call.peer >= 0 ? control().mailbox_of(call.peer) == nullptr : spans_processes)) {
      return invalid_argument(
          "{}: the elements are pointers or views, which mean nothing in another process; pass "
          "what they refer to",
          name_of(given.collective));
    }
    if (!on_device && given.op != OpCode::none && given.element_size > largest_host_element) {
      return invalid_argument("{}: an element has {} bytes, but CCL_HOST_CHUNK_SIZE is {}",
                              name_of(given.collective), given.element_size, largest_host_element);
    }
    if (!device) return std::nullopt;
    if (on_device && call.peer == any_source)
      return invalid_argument("send/recv: a call with a stream cannot receive from any source");
    for (const Buffer& buffer : {given.input, given.output}) {
      if (buffer.count == 0) continue;
      if (on_device) {
        if (MaybeError error = device->check_buffer(buffer.data)) return error;
      } else if (device->is_device_memory(buffer.data)) {
        return invalid_argument("{}: a buffer is in device memory, so the call needs a stream",
                                name_of(given.collective));
      }
    }
    return std::nullopt;
  }

  MaybeError run_task(const Function<MaybeError(Core&)>& task, const std::source_location& where) {
    task_location = where;
    return task(*this);
  }

  /// Runs a collective that the library needs for a task.
  MaybeError run_on_host(Arguments given) {
    given.where = task_location;
    HostCall task;
    if (MaybeError error = admit(given, false, task.call)) return error;
    host->run(task);
    return task.error;
  }

  Result<Bytes> all_gather(ByteView own, ElementKind element = ElementKind::other) {
    Bytes all(own.size() * static_cast<std::size_t>(size()));
    const MaybeError error = run_on_host({.collective = Collective::all_gather,
                                          .input = {own.data(), own.size()},
                                          .output = {all.data(), all.size()},
                                          .element = element});
    if (error) return *error;
    return all;
  }

  /// `hold` keeps the buffer registered.
  MaybeError register_buffer(ByteView buffer, std::shared_ptr<void>& hold) {
    if (!device || !device->is_device_memory(buffer.data())) register_host_buffer(buffer, hold);
    if (!device) return run_on_host({Collective::barrier});
    auto held = device->register_buffer(buffer, [this](ByteView own) { return all_gather(own); });
    if (!held) return held.error();
    if (*held) hold = std::move(*held);
    return {};
  }

  /// Calls work without the registration, so a failure is only worth a warning.
  void register_host_buffer(ByteView buffer, std::shared_ptr<void>& hold) {
    if (buffer.empty()) return;
    Result<std::shared_ptr<void>> held = register_memory({buffer});
    if (held) {
      hold = std::move(*held);
    } else {
      membership.log.warn_once(
          text("a registered buffer will be copied all the same: {}", held.error().what()));
    }
  }

  Reach reach(int peer) override {
    const std::lock_guard lock{transport_mutex};
    return transport->reach(context, peer, membership.peer_info(peer).transport_address);
  }

  Result<std::unique_ptr<Link>> connect(const LinkSpec& spec) override {
    return connect_with(context, spec);
  }

  Result<std::unique_ptr<Link>> connect_with(TransportContext& own, const LinkSpec& spec) override {
    if (spec.peer == rank()) return ThreadLink::connect(own, spec);
    const std::lock_guard lock{transport_mutex};
    auto link = transport->connect(own, spec, membership.peer_info(spec.peer).transport_address);
    if (!link) return as_failure(link.error());
    return link;
  }

  Result<std::shared_ptr<void>> register_memory(const Memory& memory) override {
    const std::lock_guard lock{transport_mutex};
    return transport->register_memory(context, memory);
  }

  ForkGuard guard;
  /// The control planes of the communicators that this one was shrunk from. They tell late ranks
  /// that they were left out, which would otherwise take the closed listeners for deaths.
  std::vector<std::shared_ptr<Membership>> ancestors;
  bool has_successor = false;
  std::shared_ptr<Membership> own_membership;
  Membership& membership = *own_membership;
  /// The settings of the communicators that are split or shrunk from this one, if they differ.
  std::optional<Config> child_config;
  /// Communicators with the same settings share it.
  std::shared_ptr<RouteCache> route_cache;
  /// Counts the splits, and the attempts to grow.
  std::uint64_t splits = 0;
  Admission admission;
  bool serves_comm_id = false;
  /// The result of a grow that is not decided yet. If this communicator fails, its shrink decides.
  CoreSlot grown;
  TransportContext context{membership};
  std::size_t largest_host_element = HostEngine::largest_element(membership.config);
  /// Whether CCL_REPRODUCIBLE asks for the pairwise order.
  bool folds_pairwise = membership.config.reproducible_order == Order::pairwise;
  TransportFactory factory;
  std::unique_ptr<AnyTransport> transport;
  /// The caller, the progress thread and the proxy all use the transport.
  std::mutex transport_mutex;
  const ControlSockets* sockets = nullptr;
  Routing routing;
  std::shared_ptr<HostExecutor> host;
  std::unique_ptr<DeviceExecutor> device;
  /// These do the destructor's work, in two stages, if the process exits first. They are empty
  /// until all ranks have joined.
  std::array<std::optional<ExitHook>, 2> exit_hooks;
  std::shared_ptr<UncheckedFailure> unchecked = std::make_shared<UncheckedFailure>(rank());
  /// How many exceptions were in flight when the communicator was made.
  int exceptions = std::uncaught_exceptions();
  CurrentCall current_call;
  PendingBuffers& pending = instance_of_process<PendingBuffers>();
  /// Whether all ranks run the same file, and so give their types the same names.
  bool compares_types = false;
  bool spans_processes = false;
  /// The drop-in turns this off, since NCCL lets the buffers of a group's calls overlap.
  bool checks_overlap = true;
  /// Where the user made the call whose task is running.
  std::source_location task_location;

  /// These are reused from call to call, so that calls stop allocating.
  std::vector<std::int64_t> counts;
  std::vector<Extent> parts;
  std::vector<BufferUse> buffer_uses;
  SpareCalls spare_calls;
};

}  // namespace ccl::inline v1::detail
