#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "../detail/comm/launched_job.hpp"
#include "../detail/comm/shrink.hpp"
#include "../detail/comm/split.hpp"
#include "../detail/comm/submit.hpp"
#include "../detail/comm/test_hooks.hpp"
#include "../detail/comm/thread_job.hpp"
#include "../detail/control/socket_control_channel.hpp"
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
        return std::make_unique<SocketControlChannel>(membership.control, membership.connector(),
                                                      timeout_of(membership.config));
      }};
  return &sockets;
}

CCL_IMPL void AnyCommunicator::join(const AnyBootstrap& bootstrap, const Config& config,
                                    TransportFactory transport, const Where& where) {
  InitOptions options;
  // The exchange reports an ID that is not valid.
  if (const Result<RootContact> root = contact_of(bootstrap.id ? *bootstrap.id : UniqueId{})) {
    options.token = root->token;
    options.root = root->address;
  }
  adopt(*this, Init::run(bootstrap, options, config, transport), where);
}

CCL_IMPL void AnyCommunicator::join_launched_job(const Config& config, TransportFactory transport,
                                                 const Where& where) {
  adopt(*this, detail::join_launched_job(config, transport, where), where);
}

CCL_IMPL bool AnyCommunicator::create_all(const std::vector<int>& devices, const Config& config,
                                          TransportFactory transport, const RankList& ranks,
                                          const Where& where) {
  std::vector<MaybeError> errors(devices.size() + 1);
  errors.back() = join_as_threads(devices, config, transport, [&](int rank, Result<CoreSlot> core) {
    if (!core) item(errors, rank) = core.error();
    if (core) adopt(ranks(rank), std::move(core), where);
  });
  for (const MaybeError& error : errors) {
    if (!error) continue;
    raise(located(*error, where));
    return false;
  }
  return true;
}

CCL_IMPL void AnyCommunicator::run_local(int size, const Config& config, TransportFactory transport,
                                         const RankList& ranks, const Function<void(int)>& body,
                                         const Where& where) {
  run_thread_job(size, config, transport, ranks, body, where);
}

CCL_IMPL int AnyCommunicator::rank() const noexcept { return core() ? core()->rank() : -1; }
CCL_IMPL int AnyCommunicator::size() const noexcept { return core() ? core()->size() : 0; }

CCL_IMPL std::string AnyCommunicator::describe() const {
  return core() ? detail::describe(*core()) : "an empty communicator\n";
}

CCL_IMPL void AnyCommunicator::run(Arguments& given, const AnyReduction& reduction,
                                   const Reducer& reducer) const {
  if (const MaybeError error = submit_to_host(handle, given, reduction, reducer, open_group))
    raise_from(handle, *error, given.where);
}

CCL_IMPL void AnyCommunicator::run(Arguments& given, const AnyReduction& reduction,
                                   const DeviceArguments& device) const {
  if (const MaybeError error = submit_to_device(handle, given, reduction, device))
    raise_from(handle, *error, given.where);
}

CCL_IMPL Request AnyCommunicator::start(Arguments& given, const AnyReduction& reduction,
                                        const Reducer& reducer) const {
  DeferredCalls calls;
  if (open_group != nullptr) {
    raise(async_in_group(given.where));
  } else if (const MaybeError error = submit_to_host(handle, given, reduction, reducer, &calls)) {
    raise_from(handle, *error, given.where);
  }
  return start_calls(calls);
}

CCL_IMPL bool AnyCommunicator::can_return_value(const Where& where) const {
  if (open_group == nullptr) return true;
  raise_from(handle, invalid_argument("all_reduce cannot return a value inside a group"), where);
  return false;
}

/// Moves a new communicator into the slot that its user already holds.
inline MaybeError set_child(CoreSlot& slot, const Core& parent, Result<CoreSlot> child) {
  if (!child) return child.error();
  slot = std::move(*child);
  if (slot) slot->unchecked->relate_to(*parent.unchecked);
  return {};
}

CCL_IMPL AnyCommunicator AnyCommunicator::split(int color, int key, const Where& where) const {
  const auto slot = std::make_shared<CoreSlot>();
  const auto task = [color, key, slot](Core& parent) {
    return parent.on_own_device(
        [&] { return set_child(*slot, parent, Split::run(parent, color, key)); });
  };
  if (const MaybeError error = submit_task(handle, "split", where, task))
    raise_from(handle, *error, where);
  return {slot};
}

CCL_IMPL AnyCommunicator AnyCommunicator::shrink(const std::vector<int>& excluded,
                                                 const Where& where) const {
  const auto slot = std::make_shared<CoreSlot>();
  const auto task = [excluded, slot](Core& parent) {
    MaybeError error = parent.on_own_device(
        [&] { return set_child(*slot, parent, Shrink::run(parent, excluded)); });
    if (const MaybeError cause = parent.control().health().recorded())
      parent.unchecked->mark_reported(*cause);
    return error;
  };
  if (const MaybeError error = submit_task(handle, "shrink", where, task, true))
    raise_from(handle, *error, where);
  return {slot};
}

/// What a `Registration` keeps alive. A group fills it in after the handle has been returned.
struct RegistrationState {
  /// Null if no transport gains by knowing of the buffer.
  std::shared_ptr<void> hold;
  bool done = false;
  ForkGuard guard;
};

CCL_IMPL Registration AnyCommunicator::register_buffer(Buffer buffer, std::size_t element_size,
                                                       const Where& where) const {
  // A forked child must not end its parent's registration.
  const std::shared_ptr<RegistrationState> state{new RegistrationState, [](RegistrationState* own) {
                                                   if (own->guard.original()) delete own;
                                                 }};
  const auto task = [buffer, element_size, state](Core& own) -> MaybeError {
    if (buffer.count >= impossible_bytes / element_size)
      return invalid_argument("register_buffer: no memory can hold {} elements", buffer.count);
    MaybeError error = own.register_buffer(
        {static_cast<const std::byte*>(buffer.data), buffer.count * element_size}, state->hold);
    state->done = !error;
    return error;
  };
  if (const MaybeError error = submit_task(handle, "register_buffer", where, task))
    raise_from(handle, *error, where);
  return Registration{{state, &state->done}};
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

}  // namespace ccl::inline v1::detail
