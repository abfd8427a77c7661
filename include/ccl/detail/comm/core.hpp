#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <source_location>
#include <string>
#include <utility>
#include <vector>

#include "../../transport_context.hpp"
#include "../device/interface.hpp"
#include "../host/executor.hpp"
#include "../os/exit_hook.hpp"
#include "../os/module.hpp"
#include "../transport/shm/thread_link.hpp"
#include "../util/profiler_range.hpp"
#include "arguments.hpp"
#include "call_guard.hpp"
#include "overlap.hpp"
#include "planning.hpp"

namespace ccl::inline v1::detail {

/// A transport with its type erased.
class AnyTransport {
 public:
  AnyTransport() = default;
  AnyTransport(const AnyTransport&) = delete;
  AnyTransport& operator=(const AnyTransport&) = delete;
  virtual ~AnyTransport() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual bool has_device() const = 0;
  [[nodiscard]] virtual bool has_rdma() const = 0;
  virtual Result<Bytes> open(TransportContext& context) = 0;
  virtual Reach reach(TransportContext& context, int peer, ByteView address) = 0;
  virtual Result<std::unique_ptr<Link>> connect(TransportContext& context, const LinkSpec& spec,
                                                ByteView address) = 0;

  virtual Result<std::shared_ptr<void>> register_memory(TransportContext& context,
                                                        const Memory& memory) = 0;
  virtual std::vector<std::string> nics(TransportContext& context) = 0;
  /// Null if it does not carry device memory.
  [[nodiscard]] virtual Planning::ReadGpus gpu_reader() const = 0;
  /// Null if it does not carry device memory.
  virtual Result<std::unique_ptr<DeviceExecutor>> start_device(const DeviceStart& start) = 0;
};

/// How the control plane reaches other processes. Null if all ranks share one, which keeps socket
/// code out of such a program.
struct ControlSockets {
  MaybeError (*listen)(Membership&) = nullptr;
  std::unique_ptr<ControlChannel> (*make_control_channel)(Membership&) = nullptr;
};

[[gnu::cold]] inline Error forked_error() {
  return invalid_argument("the communicator belongs to the process that this one was forked from");
}

/// An `invalid_argument` says where the call was made. Other errors name their calls themselves.
[[gnu::cold]] inline Error located(const Error& error, const std::source_location& where) {
  if (error.code() != Errc::invalid_argument || where.line() == 0) return error;
  return {error.code(),
          text("{} (called at {})", error.what(), place_of(where.file_name(), where.line())),
          error.culprit()};
}

/// Everything that a communicator owns, with no template parameter. `Joining` fills it in.
struct Core final : Network {
  explicit Core(std::shared_ptr<Membership> own) : own_membership{std::move(own)} {}

  /// The goodbye goes out before the links close, so that peers know why they do.
  ~Core() override {
    exit_hook.reset();
    const bool was_in_service = std::exchange(last_checks, nullptr) != nullptr;
    if (was_in_service && std::uncaught_exceptions() > exceptions) unwind();
    CallCounts calls{.has_device = device ? 1U : 0U};
    if (host) {
      host->stop();
      calls.host = host->engine().completed_calls();
    }
    if (device) {
      calls.device = device->drain();
      device->stop_sending();
    }
    if (was_in_service) close_accounts()->wait();
    if (unseen.use_count() > 1) unseen->report_at_exit();
    if (!has_successor) control().leave(calls);
  }

  /// Flags of which all ranks have every one only if they run the same file.
  static std::uint64_t module_flags() {
    const auto digest = static_cast<std::uint32_t>(Module::own().digest);
    return std::uint64_t{digest} << 32 | ~digest;
  }

  /// When all ranks have joined.
  void begin_service(bool runs_one_module) {
    compares_types = runs_one_module;
    unseen->identify(control().attribution().id());
    for (const PeerInfo& peer_info : membership.peer_infos)
      spans_processes = spans_processes || peer_info.peer.process != membership.self.process;
    const auto at_exit = [this] {
      std::shared_ptr<Latch> settled = close_accounts();
      unseen->report();
      return settled;
    };
    last_checks = std::make_unique<ExitHook>(at_exit, ExitHook::Stage::prepare);
  }

  /// Looks for calls that failed and sends that were lost. It does not block, or call CUDA.
  std::shared_ptr<Latch> close_accounts() {
    if (host->engine().has_failed_call() || (device && device->has_failed_call())) {
      unseen->note(control().health().recorded().value_or(
          Error{Errc::system, "a kernel gave up as the process was exiting"}));
    }
    if (device) device->count_replays();
    return membership.transfers.settle();
  }

  /// An exception is ending this rank, which must not wait for peers on its way out.
  [[gnu::cold]] void unwind() {
    unseen->dismiss();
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
    if (held.enter(current_call, name, where)) return {};
    return guard.original() ? held.retry(current_call, name, where) : forked_error();
  }

  [[nodiscard]] ControlPlane& control() { return membership.control; }
  [[nodiscard]] int rank() const { return membership.control.rank(); }
  [[nodiscard]] int size() const { return membership.control.size(); }

  /// Any thread.
  MaybeError failure() {
    if (!guard.original()) return forked_error();
    if (device) device->collect_faults();
    if (!control().health().failed()) return {};
    return control().health().failure();
  }

  /// All that must hold before a call is queued. The call points into `parts`.
  MaybeError admit(Arguments& given, bool on_device, Call& call) {
    if (MaybeError error = failure()) return error;
    membership.related_comms.note_call();
    if (MaybeError error = check(given, on_device, call)) return error;
    return pending.any() ? pending.check({&call, &call.signature, this, on_device}) : std::nullopt;
  }

  [[gnu::always_inline]] MaybeError check(Arguments& given, bool on_device, Call& call) {
    if (!compares_types) given.type_digest = 0;
    if (MaybeError error = CallChecker{given, rank(), size(), counts, parts}.check(call))
      return error;
    if (given.holds_addresses &&
        (call.is_transfer() ? control().mailbox_of(call.peer) == nullptr : spans_processes)) {
      return invalid_argument(
          "{}: the elements are pointers or views, which mean nothing in another process; pass "
          "what they refer to",
          name_of(given.collective));
    }
    if (!on_device && given.op != OpCode::none && given.element_size > largest_host_element) {
      return invalid_argument("{}: an element has {} bytes, but CCL_HOST_CHUNK_SIZE is {}",
                              name_of(given.collective), given.element_size, largest_host_element);
    }
    if (!device) return {};
    for (const Buffer& buffer : {given.input, given.output}) {
      if (buffer.count == 0) continue;
      if (on_device) {
        if (MaybeError error = device->check_buffer(buffer.data)) return error;
      } else if (device->is_device_memory(buffer.data)) {
        return invalid_argument("{}: a buffer is in device memory, so the call needs a stream",
                                name_of(given.collective));
      }
    }
    return on_device ? device->check_joined() : std::nullopt;
  }

  /// For the library's own exchanges.
  MaybeError run_on_host(Arguments given) {
    given.where = task_place;
    HostJob job;
    if (MaybeError error = admit(given, false, job.call)) return error;
    host->run(job);
    return job.error;
  }

  Result<Bytes> all_gather(ByteView own) {
    Bytes all(own.size() * static_cast<std::size_t>(size()));
    const MaybeError error = run_on_host({.collective = Collective::all_gather,
                                          .input = {own.data(), own.size()},
                                          .output = {all.data(), all.size()}});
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

  /// Calls work without it, so a failure is only worth a warning.
  void register_host_buffer(ByteView buffer, std::shared_ptr<void>& hold) {
    if (buffer.empty()) return;
    Result<std::shared_ptr<void>> held = register_memory({buffer, routing.nearest_nics(rank())});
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
    if (spec.peer == rank()) return ThreadLink::connect(context, spec);
    const std::lock_guard lock{transport_mutex};
    auto link =
        transport->connect(context, spec, membership.peer_info(spec.peer).transport_address);
    if (!link) return as_failure(link.error());
    return link;
  }

  Result<std::shared_ptr<void>> register_memory(const Memory& memory) override {
    const std::lock_guard lock{transport_mutex};
    return transport->register_memory(context, memory);
  }

  ForkGuard guard;
  /// Those of communicators that this one was shrunk from. They tell ranks that were left out so,
  /// which would otherwise take the closed listeners for deaths and go on alone.
  std::vector<std::shared_ptr<Membership>> ancestors;
  bool has_successor = false;
  std::shared_ptr<Membership> own_membership;
  Membership& membership = *own_membership;
  /// What a split or a shrink of it is made with.
  Config child_config = membership.config;
  TransportContext context = ContextAccess::make(membership);
  std::size_t largest_host_element = HostEngine::largest_element(membership.config);
  std::unique_ptr<AnyTransport> transport;
  /// The caller, the progress thread and the proxy all use the transport.
  std::mutex transport_mutex;
  ControlSockets control_sockets;
  Routing routing;
  std::unique_ptr<HostExecutor> host;
  std::unique_ptr<DeviceExecutor> device;
  std::optional<ExitHook> exit_hook;
  /// Null until all ranks have joined.
  std::unique_ptr<ExitHook> last_checks;
  std::shared_ptr<UnseenFailure> unseen = std::make_shared<UnseenFailure>(rank());
  /// How many were in flight when it was made.
  int exceptions = std::uncaught_exceptions();
  CurrentCall current_call;
  PendingBuffers& pending = PendingBuffers::get();
  /// Whether all ranks run the same file, and so give their types the same names.
  bool compares_types = false;
  bool spans_processes = false;
  /// NCCL lets the buffers of a group's calls overlap, so the drop-in does.
  bool checks_overlap = true;
  /// Where the user made the call that the library's own exchanges serve.
  std::source_location task_place;

  /// Reused from call to call, so that calls stop allocating.
  std::vector<std::int64_t> counts;
  std::vector<Extent> parts;
  std::vector<BufferUse> buffer_uses;
  /// Host calls that have succeeded, and have no owner.
  DeferredCalls spare_calls;
};

/// A forked child's copy is abandoned: its locks may be held by threads that are not there.
inline void CoreDeleter::operator()(Core* core) const {
  if (core->guard.original()) delete core;
}

}  // namespace ccl::inline v1::detail
