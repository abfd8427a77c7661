#pragma once

#include "../host/transfers/transfers.hpp"
#include "submit.hpp"

// Only this file refers to the queues of transfers, so a program without any does not contain them.
namespace ccl::inline v1::detail {

/// Tells `submit_to_host` and `start_on_host` how to treat a send or a receive.
struct HostTransfer {
  [[gnu::always_inline]] static MaybeError admit(Core& core, Arguments& given, HostCall& task) {
    if (admit_plain(core, given, task.call)) return std::nullopt;
    return admit_any(core, given, task);
  }

  /// A transfer has no op and no counts to copy.
  static void detach(Deferred& /*call*/) {}

  /// Admits the usual transfer at a third of the cost. It refuses nothing, but returns false for
  /// any call that is not plainly right.
  [[gnu::always_inline]] static bool admit_plain(Core& core, const Arguments& given, Call& call) {
    const Buffer& buffer = given.sends ? given.input : given.output;
    const Extent memory{buffer.address(), buffer.count * given.element_size};
    const bool is_plain = buffer.data != nullptr && buffer.count <= UINT32_MAX &&
                          memory.bytes < impossible_bytes && given.tag >= 0 &&
                          core.control().is_rank(given.root) && !given.holds_addresses;
    if (!is_plain || core.device || !core.host->engine().transfers() ||
        core.control().health().failed())
      return false;
    core.membership.related_comms.on_call();
    call.signature = {.count = buffer.count,
                      .sequence = static_cast<std::uint32_t>(given.tag),
                      .digest = core.compares_types ? given.type_digest : std::uint16_t{0},
                      .element_size = given.element_size,
                      .element = given.element,
                      .collective = Collective::transfer};
    call.input = call.output = memory.offset;
    call.peer = given.root;
    call.sends = given.sends;
    call.where = given.where;
    (given.sends ? call.read : call.written) = memory;
    (given.sends ? call.written : call.read) = {};
    return !core.pending.may_overlap(memory) ||
           !core.pending.check({&call, &call.signature, &core, false});
  }

  [[gnu::noinline]] static MaybeError admit_any(Core& core, Arguments& given, HostCall& task) {
    if (MaybeError error = HostCollective{{}, {}}.admit(core, given, task)) return error;
    HostEngine& engine = core.host->engine();
    if (engine.transfers()) return {};
    const HostExecutor::Turn turn{*core.host};
    engine.transfers() = std::make_unique<Transfers>(engine);
    return {};
  }
};

/// Waits for the message that `given` describes.
inline Result<MessageInfo> probe_on_host(const CoreHandle& core, Arguments& given) {
  if (open_group != nullptr) return invalid_argument("probe cannot return a value inside a group");
  const ProfilerRange range{"ccl probe"};
  CallGuard guard;
  HostCall task;
  if (const MaybeError error = enter(core, guard, "probe", given.where)) return *error;
  if (const MaybeError error = HostTransfer::admit_any(**core, given, task)) return *error;
  (*core)->host->run(task);
  if (task.error) return *task.error;
  return MessageInfo{task.source, task.bytes_done};
}

}  // namespace ccl::inline v1::detail
