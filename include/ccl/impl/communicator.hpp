#pragma once

#include "../detail/comm/grow.hpp"
#include "../detail/comm/launched_job.hpp"
#include "../detail/comm/newcomer.hpp"
#include "../detail/comm/shrink.hpp"
#include "../detail/comm/split.hpp"
#include "../detail/comm/submit_norm.hpp"
#include "../detail/comm/submit_transfer.hpp"
#include "../detail/comm/thread_job.hpp"
#include "../detail/control/socket_control_channel.hpp"
#include "../detail/membership/status_service.hpp"
#include "group.hpp"
#include "unique_id.hpp"

namespace ccl::inline v1::detail {

/// A forked child abandons its copy, whose locks may be held by threads that it does not have.
CCL_IMPL void CoreDeleter::operator()(Core* core) const {
  if (core->guard.original()) delete core;
}

CCL_IMPL const ControlSockets* control_sockets() {
  static constexpr ControlSockets sockets{
      [](Membership& membership) {
        const MaybeError error = membership.listen(SocketKind::local);
        return error ? error : membership.listen(SocketKind::network);
      },
      [](Membership& membership) -> std::unique_ptr<ControlChannel> {
        Family& family = *membership.family;
        if (!family.connections) {
          family.connections = std::make_shared<LocalConnections>(
              family.thread.loop(), *family.listeners, membership.control.max_message_size());
        }
        return std::make_unique<SocketControlChannel>(membership.control, *membership.sockets,
                                                      *family.connections, membership.config);
      }};
  return &sockets;
}

CCL_IMPL void start_status_service([[maybe_unused]] Membership& membership) {
  if constexpr (has_status) StatusService::start(membership);
}

CCL_IMPL AnyCommunicator AnyCommunicator::join(const AnyBootstrap& bootstrap, const Config& config,
                                               TransportFactory transport, const Where& where) {
  InitOptions options;
  // The exchange reports an ID that is not valid.
  if (bootstrap.id != nullptr) {
    if (const Result<RootContact> root = contact_of(*bootstrap.id)) {
      options.token = root->token;
      options.root = root->address;
    }
  }
  return adopt(Init::run(bootstrap, options, config, transport), where);
}

CCL_IMPL AnyCommunicator AnyCommunicator::from_environment(const Config& config,
                                                           TransportFactory transport,
                                                           const Where& where) {
  return adopt(join_launched_job(config, transport, where), where);
}

CCL_IMPL AnyCommunicator AnyCommunicator::join_running(const UniqueId* id, const Config& config,
                                                       TransportFactory transport,
                                                       const Where& where) {
  if (id == nullptr) return adopt(Newcomer::run(nullptr, config, transport), where);
  const Result<RootContact> contact = contact_of(*id);
  return adopt(Newcomer::run(&contact, config, transport), where);
}

CCL_IMPL std::vector<AnyCommunicator> AnyCommunicator::create_all(const std::vector<int>& devices,
                                                                  const Config& config,
                                                                  TransportFactory transport,
                                                                  const Where& where) {
  std::vector<AnyCommunicator> ranks(devices.size());
  std::vector<MaybeError> errors(devices.size() + 1);
  errors.back() = join_as_threads(devices, config, transport, [&](int rank, Result<CoreSlot> core) {
    if (!core) item(errors, rank) = core.error();
    if (core) item(ranks, rank) = adopt(std::move(core), where);
  });
  for (const MaybeError& error : errors) {
    if (!error) continue;
    raise(located(*error, where));
    return {};
  }
  return ranks;
}

CCL_IMPL void AnyCommunicator::run_local(int size, const Config& config, TransportFactory transport,
                                         const Function<void(AnyCommunicator&)>& body,
                                         const Where& where) {
  if (const MaybeError error = check_size(size)) return raise(located(*error, where));
  const Result<int> count = transport.device_backend ? transport.device_backend->count() : 1;
  if (!count) return raise(count.error());
  std::vector<int> devices(static_cast<std::size_t>(size));
  for (int rank = 0; rank < size; ++rank) item(devices, rank) = rank % *count;

  FirstCause failures;
  // These outlive the ranks, because one exception from here reports every rank's failure.
  std::vector<std::shared_ptr<UncheckedFailure>> unchecked(devices.size());
  const auto run_rank = [&](int rank, Result<CoreSlot> core) {
    if (core) item(unchecked, rank) = (*core)->unchecked;
    AnyCommunicator comm;
    const bool threw = failures.watch([&] {
      comm = adopt(std::move(core), where);
      if (comm.core()) body(comm);
    });
    if (threw && comm.core()) comm.core()->unwind();
  };
  if (const MaybeError error = join_as_threads(devices, config, transport, run_rank))
    return raise(*error);
  for (const auto& failure : unchecked) {
    if (failure && failures.any()) failure->dismiss();
  }
  failures.rethrow();
}

CCL_IMPL int AnyCommunicator::rank() const noexcept { return core() ? core()->rank() : -1; }
CCL_IMPL int AnyCommunicator::size() const noexcept { return core() ? core()->size() : 0; }

CCL_IMPL std::string AnyCommunicator::describe() const {
  return core() ? detail::describe(*core()) : "an empty communicator\n";
}

CCL_IMPL void AnyCommunicator::run(Arguments& given, const AnyReduction& reduction,
                                   const Reducer& reducer) const {
  if (const MaybeError error = submit_to_host(handle, given, HostCollective{reduction, reducer}))
    raise_from(handle, *error, given.where);
}

CCL_IMPL void AnyCommunicator::transfer(Arguments& given) const {
  if (const MaybeError error = submit_to_host(handle, given, HostTransfer{}))
    raise_from(handle, *error, given.where);
}

CCL_IMPL MessageInfo AnyCommunicator::probe(int peer, Tag tag, const Where& where) const {
  Arguments given{.collective = Collective::transfer,
                  .tag = tag.value(),
                  .root = peer,
                  .element_size = 0,
                  .where = where};
  const Result<MessageInfo> found = probe_on_host(handle, given);
  if (found) return *found;
  raise_from(handle, found.error(), where);
  return {};
}

CCL_IMPL void AnyCommunicator::run(Arguments& given, const AnyReduction& reduction,
                                   const DeviceArguments& device) const {
  if (const MaybeError error = submit_to_device(handle, given, reduction, device))
    raise_from(handle, *error, given.where);
}

CCL_IMPL void AnyCommunicator::run_norm(Arguments& given, Buffer residual, Buffer weight,
                                        float epsilon, const DeviceArguments& device) const {
  if (const MaybeError error = submit_norm(handle, given, residual, weight, epsilon, device))
    raise_from(handle, *error, given.where);
}

CCL_IMPL Request AnyCommunicator::start(Arguments& given, const AnyReduction& reduction,
                                        const Reducer& reducer) const {
  Request request;
  if (const MaybeError error =
          start_on_host(handle, given, HostCollective{reduction, reducer}, request))
    raise_from(handle, *error, given.where);
  return request;
}

CCL_IMPL Request AnyCommunicator::start_transfer(Arguments& given) const {
  Request request;
  if (const MaybeError error = start_on_host(handle, given, HostTransfer{}, request))
    raise_from(handle, *error, given.where);
  return request;
}

CCL_IMPL bool AnyCommunicator::can_return_value(const Where& where) const {
  if (open_group == nullptr) return true;
  raise_from(handle,
             invalid_argument("a call cannot return a value inside a group; pass it a buffer"),
             where);
  return false;
}

/// Makes a communicator on the parent's device, in the slot that its user already holds.
inline MaybeError make_child(CoreSlot& slot, Core& parent, const Function<Result<CoreSlot>()>& make,
                             bool same_job = true) {
  const auto fill = [&]() -> MaybeError {
    Result<CoreSlot> child = make();
    if (!child) return child.error();
    slot = std::move(*child);
    if (slot && same_job) slot->unchecked->relate_to(*parent.unchecked);
    return {};
  };
  return parent.device ? parent.factory.device_backend->on_device(parent.device->device(), fill)
                       : fill();
}

CCL_IMPL AnyCommunicator AnyCommunicator::split(int color, int key, const Where& where) const {
  const auto slot = std::make_shared<CoreSlot>();
  const auto task = [color, key, slot](Core& parent) {
    return make_child(*slot, parent, [&] { return Split::run(parent, color, key); });
  };
  submit_task(handle, "split", where, task);
  return {slot};
}

CCL_IMPL AnyCommunicator AnyCommunicator::shrink(const std::vector<int>& excluded,
                                                 const Where& where) const {
  const auto slot = std::make_shared<CoreSlot>();
  const auto task = [excluded, slot](Core& parent) {
    MaybeError error = make_child(*slot, parent, [&] { return Shrink::run(parent, excluded); });
    if (const MaybeError cause = parent.control().health().recorded())
      parent.unchecked->mark_reported(*cause);
    return error;
  };
  submit_task(handle, "shrink", where, task, true);
  return {slot};
}

CCL_IMPL UniqueId AnyCommunicator::invite(const Where& where) const {
  CallGuard guard;
  MaybeError error = enter(handle, guard, "invite", where);
  if (!error) error = start_newcomer_queue(*core());
  const Result<RootContact> contact =
      error ? *error : core()->admission.queue->invite(core()->membership.config);
  return id_or_raise(contact ? contact : located(contact.error(), where));
}

CCL_IMPL int AnyCommunicator::waiting(const Where& where) const {
  int count = 0;
  if (!can_return_value(where)) return count;
  // If the communicator cannot be entered, the call below says why.
  if (CallGuard guard; !enter(handle, guard, "waiting", where)) count = own_newcomers(*core());
  Arguments given{.collective = Collective::all_reduce,
                  .input = {&count, 1},
                  .output = {&count, 1},
                  .element = ElementKind::growth,
                  .element_size = sizeof count,
                  .op = OpCode::sum,
                  .where = where};
  // The general loop would be instantiated in every program.
  const Reducer add{[](const void*, const ReduceTask& task) {
    if (task.bytes == 0) return;
    int total = 0;
    for (const Operand& operand : task.operands) total += load_unaligned<int>(operand.data);
    std::memcpy(task.result, &total, sizeof total);
  }};
  run(given, AnyReduction{}, add);
  return count;
}

CCL_IMPL AnyCommunicator AnyCommunicator::grow(const Where& where) const {
  const auto slot = std::make_shared<CoreSlot>();
  const auto task = [slot](Core& parent) {
    return make_child(*slot, parent, [&] { return Grow::run(parent); }, false);
  };
  submit_task(handle, "grow", where, task);
  return {slot};
}

/// What a `Registration` or a `Window` keeps alive. A group fills it in after the handle has been
/// returned.
struct RegistrationState {
  /// Null if no transport gains by knowing of the buffer.
  std::shared_ptr<void> hold;
  bool done = false;
  WindowHandle window;
  ForkGuard guard;

  /// A forked child must not end its parent's registration.
  static std::shared_ptr<RegistrationState> make() {
    return {new RegistrationState, [](RegistrationState* own) {
              if (own->guard.original()) delete own;
            }};
  }
};

CCL_IMPL Registration AnyCommunicator::register_buffer(Buffer buffer, std::size_t element_size,
                                                       const Where& where) const {
  const std::shared_ptr state = RegistrationState::make();
  const auto task = [buffer, element_size, state](Core& own) -> MaybeError {
    if (buffer.count >= impossible_bytes / element_size)
      return invalid_argument("register_buffer: no memory can hold {} elements", buffer.count);
    MaybeError error = own.register_buffer(
        {static_cast<const std::byte*>(buffer.data), buffer.count * element_size}, state->hold);
    state->done = !error;
    return error;
  };
  submit_task(handle, "register_buffer", where, task);
  return Registration{{state, &state->done}};
}

CCL_IMPL std::shared_ptr<const WindowHandle> AnyCommunicator::register_window(
    const Arguments& given) const {
  const std::shared_ptr state = RegistrationState::make();
  const auto task = [given, state](Core& own) -> MaybeError {
    const Buffer buffer = given.input;
    if (buffer.count >= impossible_bytes / given.element_size)
      return invalid_argument("register_window: no memory can hold {} elements", buffer.count);
    const WindowRequest request{
        {static_cast<const std::byte*>(buffer.data), buffer.count * given.element_size},
        given.element,
        given.element_size,
        given.where};
    auto held = own.device->register_window(
        request, [&](ByteView bytes) { return own.all_gather(bytes); }, state->window);
    if (!held) return held.error();
    state->hold = std::move(*held);
    return {};
  };
  submit_task(handle, "register_window", given.where, task);
  return {state, &state->window};
}

CCL_IMPL void AnyCommunicator::abort() const noexcept {
  if (!core() || !core()->guard.original()) return;
  core()->unchecked->dismiss();
  core()->control().fail({Errc::aborted, text("rank {} aborted", rank()), rank()});
  if (core()->device) core()->device->release_streams();
}

CCL_IMPL void AnyCommunicator::synchronize(const Where& where) const {
  MaybeError refusal;
  if (core() && core()->guard.original() && core()->device) {
    CallGuard guard;
    refusal = core()->enter(guard, "synchronize", where);
    if (!refusal) core()->device->synchronize();
  }
  refusal ? raise_from(handle, *refusal, where) : check(where);
}

CCL_IMPL void AnyCommunicator::check(const Where& where) const {
  const MaybeError error = core() ? core()->failure() : empty_communicator();
  if (error) raise_from(handle, *error, where);
}

CCL_IMPL std::optional<Errc> AnyCommunicator::status() const noexcept {
  if (!core()) return Errc::invalid_argument;
  const MaybeError error = core()->failure();
  if (!error) return std::nullopt;
  core()->unchecked->mark_reported(*error);
  return error->code();
}

CCL_IMPL void AnyCommunicator::set_timeout(std::chrono::milliseconds timeout,
                                           const Where& where) const {
  if (!core()) return raise_from(handle, empty_communicator(), where);
  if (!core()->guard.original()) return raise_from(handle, forked_error(), where);
  if (timeout.count() < 0)
    return raise_from(handle, invalid_argument("set_timeout: the timeout is negative"), where);
  core()->membership.diagnosis.set_timeout(timeout);
}

CCL_IMPL std::optional<Error> AnyCommunicator::diagnose() const {
  if (!core()) return empty_communicator();
  const MaybeError wait =
      core()->failure() ? MaybeError{} : core()->membership.diagnosis.explain_wait();
  return wait ? wait : core()->failure();
}

}  // namespace ccl::inline v1::detail
