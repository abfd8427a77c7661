#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <source_location>
#include <string>
#include <utility>
#include <vector>

#include "../../transport_context.hpp"
#include "../base/profiler_range.hpp"
#include "../device/interface.hpp"
#include "../host/executor.hpp"
#include "../link/thread_link.hpp"
#include "../os/exit_hook.hpp"
#include "arguments.hpp"
#include "deferred.hpp"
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
  std::unique_ptr<Courier> (*make_courier)(Membership&) = nullptr;
};

[[gnu::cold]] inline Error forked_error() {
  return invalid_argument("the communicator belongs to the process that this one was forked from");
}

/// Everything that a communicator owns, with no template parameter. `Joining` fills it in.
struct Core final : Network {
  explicit Core(std::shared_ptr<Membership> own) : standing{std::move(own)} {}

  /// The goodbye goes out before the links close, so that peers know why they do.
  ~Core() override {
    exit_hook.reset();
    CallCounts calls{.has_device = device ? 1U : 0U};
    if (host) {
      host->stop();
      calls.host = host->engine().completed_calls();
    }
    if (device) {
      calls.device = device->drain();
      device->stop_sending();
    }
    if (!has_heir) control().leave(calls);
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
    if (MaybeError error = CallChecker{given, rank(), size(), parts}.check(call)) return error;
    if (!on_device && given.op != OpCode::none && given.element_size > largest_host_element) {
      return invalid_argument(name_of(given.collective), ": an element has ", given.element_size,
                              " bytes, but CCL_HOST_CHUNK_SIZE is ", largest_host_element);
    }
    if (!device) return {};
    for (const Buffer& buffer : {given.input, given.output}) {
      if (buffer.count == 0) continue;
      if (on_device) {
        if (MaybeError error = device->check_buffer(buffer.data)) return error;
      } else if (device->is_device_memory(buffer.data)) {
        return invalid_argument(name_of(given.collective),
                                ": a buffer is in device memory, so the call needs a stream");
      }
    }
    return on_device ? device->check_joined() : std::nullopt;
  }

  /// For the library's own exchanges.
  MaybeError run_on_host(Arguments given) {
    given.where = errand_place;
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
      membership.log.warn("a registered buffer will be copied all the same: {}",
                          held.error().what());
    }
  }

  Reach reach(int peer) override {
    const std::lock_guard lock{transport_mutex};
    return transport->reach(context, peer, membership.card(peer).transport_address);
  }

  Result<std::unique_ptr<Link>> connect(const LinkSpec& spec) override {
    if (spec.peer == rank()) return ThreadLink::connect(context, spec);
    const std::lock_guard lock{transport_mutex};
    auto link = transport->connect(context, spec, membership.card(spec.peer).transport_address);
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
  std::vector<std::shared_ptr<Membership>> forebears;
  bool has_heir = false;
  std::shared_ptr<Membership> standing;
  Membership& membership = *standing;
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
  /// Where the user made the call that the library's own exchanges serve.
  std::source_location errand_place;

  /// Reused from call to call, so that calls stop allocating.
  std::vector<std::int64_t> counts;
  std::vector<Extent> parts;
  /// Host calls that have succeeded, and have no owner.
  DeferredCalls spare_calls;
};

/// A forked child's copy is abandoned: its locks may be held by threads that are not there.
inline void CoreDeleter::operator()(Core* core) const {
  if (core->guard.original()) delete core;
}

}  // namespace ccl::inline v1::detail
